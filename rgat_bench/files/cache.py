"""Where derived files go, so that a dataset's own folder is never written."""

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
    """A folder of the cache, which no other process is building."""
    folder = cache_folder() / name
    with writing(f"{folder} (RGAT_BENCH_CACHE names another place)"):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            yield folder
