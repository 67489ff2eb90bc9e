"""The built-in graphs and the demo's model, made at first use and cached."""

from pathlib import Path

from rgat_bench.files.cache import locked_cache
from rgat_bench.harness.settings import RunSettings
from rgat_bench.progress import log
from rgat_bench.tools.generate import generate
from rgat_bench.tools.train import train

_RECIPE_VERSION = 1


def built_in_graph(preset: str) -> Path:
    with locked_cache(f"{preset}-{_RECIPE_VERSION}") as folder:
        if not (folder / "tiny" / "processed").exists():
            log.info("Generating the %s graph, once, in %s.", preset, folder)
            generate(output=folder, preset=preset)
    return folder


def demo_options(settings: RunSettings) -> dict[str, Path]:
    """What turns `settings` into a run of the demo."""
    folder = built_in_graph("demo")
    if settings.model_path or settings.random_weights:
        return {"dataset_path": folder}
    checkpoint = folder / "RGAT.pt"
    with locked_cache(folder.name):
        if not checkpoint.exists():
            log.info("Training the demo's model, once.")
            small = {"num_classes": 19, "hidden": 32, "epochs": 8, "learning_rate": 0.01}
            train(dataset_path=folder, output=checkpoint, device="cpu", **small)
    return {"dataset_path": folder, "model_path": checkpoint}
