"""The main command: one LoadGen run."""

from typing import Any

from rgat_bench.options.keywords import takes_options
from rgat_bench.runtime.result import RunResult
from rgat_bench.runtime.run import make_run
from rgat_bench.runtime.settings import RunSettings


@takes_options(RunSettings, "dataset_path")
def run(**options: Any) -> RunResult:
    """Runs the benchmark in a fresh process. The logs reach `output` only if the run finishes."""
    return make_run(RunSettings.of(options), may_fall_back=True)
