"""The `prepare` job."""

from pathlib import Path
from typing import Any

from rgat_bench.datasets.igbh.reader import IGBH
from rgat_bench.datasets.registry import open_dataset
from rgat_bench.errors import InputError
from rgat_bench.tools.settings import PrepareSettings

_PROGRAM_BYTES = 350_000_000  # Python, torch and Numba


def prepare(**options: Any) -> Path:
    """Prepares what is missing or damaged, verifies the rest, and returns the store's folder."""
    settings = PrepareSettings.of(options)
    settings.refuse(["in_memory"], "prepare")
    dataset = open_dataset(settings, memory_limit=int(1e9 * settings.memory_limit) - _PROGRAM_BYTES)
    if not isinstance(dataset, IGBH):
        raise InputError("only IGBH's files need preparing")
    dataset.verify()
    return dataset.store.folder
