"""The `verify` command."""

from pathlib import Path
from typing import Any

from pydantic import PositiveFloat

from rgat_bench.analysis.trials import verified
from rgat_bench.analysis.verify_result import TOLERANCE_HELP, VERIFY_FILE, VerifyResult
from rgat_bench.backends.registry import BackendSettings
from rgat_bench.engine.settings import WorkloadSettings
from rgat_bench.files.disk import require_writable
from rgat_bench.options.keywords import takes_options
from rgat_bench.options.settings import BatchSize, option
from rgat_bench.runtime.output import publish_texts
from rgat_bench.runtime.settings import PresetSettings, RunSettings


class VerifySettings(WorkloadSettings):
    backend: BackendSettings
    presets: PresetSettings
    max_batchsize: BatchSize | None = option(None, "the size of the full batch (default: a run's)")
    tolerance: PositiveFloat | None = option(None, TOLERANCE_HELP)
    output: Path = option(Path("output/verify"), "the folder for verify.json")


@takes_options(VerifySettings, "dataset_path")
def verify(**options: Any) -> VerifyResult:
    """Checks a backend's answers against the reference model in float64, on the same draws."""
    settings = VerifySettings.of(options)
    require_writable(settings.output)
    batch = settings.model_dump(include={"max_batchsize"}, exclude_none=True)
    result = verified(RunSettings.of(settings.given_to_groups() | batch), settings.tolerance)
    publish_texts({VERIFY_FILE: result.model_dump_json(indent=2)}, settings.output)
    return result
