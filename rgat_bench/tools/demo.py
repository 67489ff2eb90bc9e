"""The built-in demo: a small generated graph and a model trained on it, made once and cached."""

import os
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from rgat_bench.errors import writing
from rgat_bench.harness.settings import RunSettings
from rgat_bench.progress import log
from rgat_bench.tools.generate import generate
from rgat_bench.tools.train import train

_FOLDER = "demo-1"  # a new recipe needs a new name


def cache_folder() -> Path:
    return Path(os.environ.get("RGAT_BENCH_CACHE") or user_cache_path("rgat-bench"))


def demo_options(settings: RunSettings) -> dict[str, Path]:
    """What turns `settings` into a run of the demo."""
    folder = cache_folder() / _FOLDER
    checkpoint = folder / "RGAT.pt"
    with writing(f"{folder} (RGAT_BENCH_CACHE names another place)"):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if not (folder / "tiny" / "processed").exists():
                generate(output=folder, preset="demo")
            if not checkpoint.exists():
                log.info("Training the demo's model, once, into %s.", folder)
                train(
                    dataset_path=folder,
                    output=checkpoint,
                    num_classes=19,
                    hidden=32,
                    epochs=8,
                    learning_rate=0.01,
                    device="cpu",
                )
    if settings.model_path or settings.random_weights:
        return {"dataset_path": folder}
    return {"dataset_path": folder, "model_path": checkpoint}
