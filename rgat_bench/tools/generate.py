"""The `generate` job."""

from pathlib import Path
from typing import Any

from rgat_bench.datasets.generated.recipe import PRESETS
from rgat_bench.datasets.generated.writer import write_graph
from rgat_bench.tools.settings import GenerateSettings


def generate(**options: Any) -> Path:
    """Writes a random graph in IGBH's layout and returns its `processed` folder."""
    preset = PRESETS[GenerateSettings.of(options).preset]
    settings = GenerateSettings.of(preset | options)
    return write_graph(settings.output, settings)
