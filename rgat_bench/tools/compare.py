"""The `compare` command."""

from typing import Any

from rgat_bench.analysis.compare_result import COMPARE_FILE, CompareResult
from rgat_bench.analysis.comparing import CompareSettings, compare_sides
from rgat_bench.keywords import takes_options
from rgat_bench.runtime.output import clear_output, publish_texts


@takes_options(CompareSettings, "base", "new")
def compare(**options: Any) -> CompareResult:
    """Says whether the new side is faster than the base. Other options are common to both."""
    settings = CompareSettings.of(options)
    clear_output(settings.output, [COMPARE_FILE])
    result = compare_sides(settings)
    publish_texts({COMPARE_FILE: result.model_dump_json(indent=2)}, settings.output)
    return result
