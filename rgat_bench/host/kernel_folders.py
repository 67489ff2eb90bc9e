"""Lists the folders that may hold a file's compiled kernels, the preferred one first."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from numba import config
from numba.core.caching import _CacheLocator
from numba.misc.appdirs import AppDirs

from rgat_bench.errors import InputError
from rgat_bench.files.folders import cache_folder, earlier_cache_folders, is_trusted, is_writable

_KERNELS = "kernels"


def folders_to_load(source: Path) -> Iterator[Path]:
    """Includes read-only folders, such as those that were filled while building an image."""
    ours = [_within(cache / _KERNELS, source) for cache in earlier_cache_folders()]
    for folder in [*_numbas_folders(source), *ours]:
        with suppress(OSError):  # another user's home folder cannot even be searched
            if folder.is_dir() and _is_safe(folder, source):
                yield folder


def folder_to_save(source: Path) -> Path | None:
    for folder in _numbas_folders(source):
        if _is_safe(folder, source) and is_writable(folder):
            return folder
    with suppress(InputError):
        ours = _within(cache_folder() / _KERNELS, source)
        if _is_safe(ours, source) and is_writable(ours):
            return ours
    return None


def _numbas_folders(source: Path) -> list[Path]:
    named = [_within(config.CACHE_DIR, source)] if config.CACHE_DIR else []
    user_wide = AppDirs(appname="numba", appauthor=False).user_cache_dir
    return [*named, source.with_name("__pycache__"), _within(user_wide, source)]


def _within(cache: Path | str, source: Path) -> Path:
    return Path(cache, _CacheLocator.get_suitable_cache_subpath(str(source)))


def _is_safe(folder: Path, source: Path) -> bool:
    """Loading a kernel runs its code. Python already runs what lies beside the source."""
    return folder.parent == source.parent or is_trusted(folder)
