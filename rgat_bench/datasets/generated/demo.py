"""Makes the built-in graphs, once, in the cache. A command that names no data uses the demo's."""

from pathlib import Path

from rgat_bench.datasets.generated.recipe import PRESETS, GraphRecipe
from rgat_bench.datasets.generated.writer import write_graph
from rgat_bench.datasets.registry import DataSettings
from rgat_bench.files.folders import locked_cache
from rgat_bench.records.progress import log

DEMO_CLASSES = 19
_RECIPE_VERSION = 1


def built_in_graph(preset: str) -> Path:
    with locked_cache(f"{preset}-{_RECIPE_VERSION}") as folder:
        if not (folder / "tiny" / "processed").exists():
            log.info("Generating the %s graph, once, in %s.", preset, folder)
            write_graph(folder, GraphRecipe.of(PRESETS[preset]))
    return folder


def or_the_demo(data: DataSettings) -> DataSettings:
    if data.names_data:
        return data
    return data.model_copy(update={"dataset_path": built_in_graph("demo")})
