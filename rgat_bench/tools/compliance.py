"""The `compliance` command."""

from pathlib import Path
from typing import Any, Literal

from rgat_bench.backends.registry import BackendSettings
from rgat_bench.engine.settings import WorkloadSettings
from rgat_bench.harness.settings import LoadSettings
from rgat_bench.options.keywords import takes_options
from rgat_bench.options.settings import Listed, option
from rgat_bench.records.results import Check
from rgat_bench.runtime.settings import PresetSettings, RunSettings


class ComplianceSettings(WorkloadSettings):
    backend: BackendSettings
    presets: PresetSettings
    load: LoadSettings
    tests: Listed[Literal["TEST01", "TEST04"]] | None = option(
        None, "the tests that must pass (default: TEST01, with TEST04 as a note)"
    )
    output: Path = option(Path("output/compliance"), "the folder for the runs and their verdicts")


@takes_options(ComplianceSettings, "dataset_path")
def compliance(**options: Any) -> list[Check]:
    """Compares audited runs with a plain performance run and an accuracy run."""
    settings = ComplianceSettings.of(options)
    from rgat_bench.submission.compliance import run_tests

    return run_tests(RunSettings.of(settings.given_to_groups()), settings.tests, settings.output)
