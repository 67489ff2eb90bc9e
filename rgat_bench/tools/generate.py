"""The `generate` command."""

from pathlib import Path
from typing import Any, Literal

from rgat_bench.datasets.generated.recipe import PRESETS, GraphRecipe
from rgat_bench.options.keywords import takes_options
from rgat_bench.options.settings import Settings, option


class GenerateSettings(Settings):
    recipe: GraphRecipe
    output: Path = option(..., "the folder to give as --dataset-path afterwards")
    preset: Literal["benchmark", "demo"] = option("benchmark", "the graph that other flags change")


@takes_options(GenerateSettings, "output")
def generate(**options: Any) -> Path:
    """Writes a random graph in IGBH's layout, and returns its `processed` folder."""
    preset = PRESETS[GenerateSettings.of(options).preset]
    settings = GenerateSettings.of(preset | options)
    from rgat_bench.datasets.generated.writer import write_graph

    return write_graph(settings.output, settings.recipe)
