"""The settings of a run as the user gave them, composed of each part's own group.

None means that the engine chooses, and `results.json` records its choices.
"""

from pathlib import Path

from pydantic import model_validator

from rgat_bench.backends.registry import (
    HTTP_BACKEND,
    REFERENCE_BACKEND,
    SAMPLER_BACKENDS,
    BackendSettings,
)
from rgat_bench.engine.settings import EngineSettings, WorkloadSettings
from rgat_bench.errors import InputError
from rgat_bench.harness.settings import LoadSettings, ModeSettings
from rgat_bench.options.settings import DEFAULT_BATCH_SIZE, Settings, option

_MULTI_STREAM_SAMPLES = 8
PROFILES = {
    "debug-dgl": "igbh-dgl-tiny",
    "rgat-dgl-small": "igbh-dgl-small",
    "rgat-dgl-medium": "igbh-dgl-medium",
    "rgat-dgl-large": "igbh-dgl-large",
    "rgat-dgl-full": "igbh-dgl",
}


class PresetSettings(Settings):
    heading = "presets"

    profile: str | None = option(None, f"a dataset with the dgl backend: {', '.join(PROFILES)}")
    tuned: Path | None = option(None, "a folder that tune wrote; other flags change its settings")

    @model_validator(mode="after")
    def _check_profile(self) -> "PresetSettings":
        if self.profile is not None and self.profile not in PROFILES:
            raise InputError(f"unknown profile {self.profile!r}; choose from {', '.join(PROFILES)}")
        return self


class RunSettings(WorkloadSettings):
    backend: BackendSettings
    presets: PresetSettings
    load: LoadSettings
    mode: ModeSettings
    trace: bool = option(False, "after the run, trace a few batches into trace.json, for Perfetto")
    output: Path = option(Path("output"), "the folder for the logs and results.json")

    @property
    def is_demo(self) -> bool:
        return not (self.data.names_data or self.presets.profile or self.backend.replayed)

    def for_engine(self, may_fall_back: bool = False) -> EngineSettings:
        """Applies the profile and the scenario, of which the engine knows nothing."""
        own = self.options().keys() - system_options()
        options = {name: value for name, value in self.given().items() if name not in own}
        if profile := self.presets.profile:
            options["dataset"] = self.data.dataset or PROFILES[profile]
            framework = SAMPLER_BACKENDS.get(self.backend.sampler, REFERENCE_BACKEND)
            options["backend"] = self.backend.backend or framework
        query = self.load.samples_per_query or _MULTI_STREAM_SAMPLES
        usual = {"SingleStream": 1, "MultiStream": query}.get(
            self.load.scenario, DEFAULT_BATCH_SIZE
        )
        if self.load.scenario == "Server" and self.backend.backend == HTTP_BACKEND:
            usual = 1  # even while warming up, and for the capacity of a load curve
        options["usual_batchsize"] = min(usual, DEFAULT_BATCH_SIZE)
        options["prefers_workers"] = self.load.scenario == "Offline"
        options |= {"max_batchsize": self.load.max_batchsize, "clients_options": own}
        return EngineSettings.of(options | {"may_fall_back": may_fall_back})

    @model_validator(mode="after")
    def _check_mode(self) -> "RunSettings":
        mode = self.mode
        if mode.find_peak_performance and (mode.accuracy or self.load.scenario != "Server"):
            raise InputError("--find-peak-performance needs --scenario Server and no --accuracy")
        if self.backend.replayed and mode.accuracy:
            raise InputError("--requests has no labels, so it cannot be scored by --accuracy")
        return self


def system_options() -> set[str]:
    """Names the options that define the system under test, as opposed to LoadGen's load on it."""
    return {*WorkloadSettings.options(), *BackendSettings.options()}
