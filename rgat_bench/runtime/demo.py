"""The built-in graphs and the demo's models, which are made on first use and then cached."""

from pathlib import Path

from rgat_bench.datasets.generated.recipe import PRESETS, GraphRecipe
from rgat_bench.datasets.generated.writer import write_graph
from rgat_bench.datasets.igbh.reader import IGBH
from rgat_bench.files.cache import locked_cache
from rgat_bench.models.checkpoint import save_checkpoint
from rgat_bench.models.registry import find_model
from rgat_bench.models.training import Trainer
from rgat_bench.progress import log

_RECIPE_VERSION = 1


def built_in_graph(preset: str) -> Path:
    with locked_cache(f"{preset}-{_RECIPE_VERSION}") as folder:
        if not (folder / "tiny" / "processed").exists():
            log.info("Generating the %s graph, once, in %s.", preset, folder)
            write_graph(folder, GraphRecipe.of(PRESETS[preset]))
    return folder


def demo_checkpoint(model_name: str) -> Path:
    folder, kind = built_in_graph("demo"), find_model(model_name)
    with locked_cache(folder.name):
        if not (checkpoint := folder / f"{model_name.upper()}.pt").exists():
            log.info("Training the demo's model, once.")
            dataset = IGBH(folder, num_classes=19, self_loops=kind.needs_self_loops)
            recipe = kind.recipe._replace(hidden=32, epochs=8, learning_rate=0.01)
            trainer = Trainer(kind, recipe, dataset)
            trainer.train()
            save_checkpoint(trainer.model, model_name, checkpoint)
    return checkpoint
