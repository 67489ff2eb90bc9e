"""Locates the cache for derived files, so that nothing is written into a dataset's folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from rgat_bench.errors import writing


def cache_folder() -> Path:
    return Path(os.environ.get("RGAT_BENCH_CACHE") or user_cache_path("rgat-bench"))


@contextmanager
def locked_cache(name: str) -> Iterator[Path]:
    """Yields a folder in the cache, locked so that only one process builds it at a time."""
    folder = cache_folder() / name
    with writing(f"{folder} (set RGAT_BENCH_CACHE to use another folder)"):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            yield folder
