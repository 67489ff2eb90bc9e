"""The `doctor` command."""

from pathlib import Path
from typing import Any

from rgat_bench.datasets.registry import DataSettings
from rgat_bench.host.devices import Device
from rgat_bench.options.keywords import takes_options
from rgat_bench.options.settings import Settings, option
from rgat_bench.records.results import Check


class DoctorSettings(Settings):
    data: DataSettings
    model_path: Path | None = option(
        None, "a checkpoint to check, whose model also decides about self-loops"
    )
    device: Device | None = option(None, "a device to check (default: a GPU if there is one)")


@takes_options(DoctorSettings, "dataset_path")
def doctor(**options: Any) -> list[Check]:
    """Finds what would stop a run, without preparing or changing anything."""
    settings = DoctorSettings.of(options)
    from rgat_bench.analysis.diagnosis import diagnose

    return diagnose(settings.data, settings.model_path, settings.device)
