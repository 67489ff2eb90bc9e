"""Finds the cache, and makes private, temporary and kept folders."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile, gettempdir, mkdtemp

from filelock import FileLock
from platformdirs import user_cache_path

from rgat_bench.errors import InputError, writing

# A run's process has a temporary directory of its own, which ends with it.
_LASTING_TEMPORARY_FOLDERS = Path("/var/tmp"), Path("/tmp")
_PREFIX = ".rgat-"
_WORK = "work"  # created under the lock, so an unlocked folder that contains it was abandoned


def cache_folder() -> Path:
    """Where the home folder is read-only, as in many containers, a temporary folder stands in."""
    if given := os.environ.get("RGAT_BENCH_CACHE"):
        return Path(given)
    if is_writable(usual := user_cache_path("rgat-bench")):
        return usual
    for parent in filter(is_writable, _LASTING_TEMPORARY_FOLDERS):
        return private_folder(_stand_in(parent), "RGAT_BENCH_CACHE")
    return usual


def earlier_cache_folders() -> list[Path]:
    """Lists all that `cache_folder` may have given an earlier process, and makes none of them."""
    given = os.environ.get("RGAT_BENCH_CACHE")
    folders = [*([Path(given)] if given else []), user_cache_path("rgat-bench")]
    for folder in map(_stand_in, _LASTING_TEMPORARY_FOLDERS):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                folders.append(folder)
    return folders


def _stand_in(parent: Path) -> Path:
    return parent / f"rgat-bench-cache-{os.getuid()}"


def prepared_folder(name: str) -> Path:
    """A store that was prepared before the home folder became read-only is still found."""
    usual = Path(os.environ.get("RGAT_BENCH_CACHE") or user_cache_path("rgat-bench"))
    is_there = os.access(usual / "prepared" / name, os.R_OK)
    return (usual if is_there else cache_folder()) / "prepared" / name


def private_folder(folder: Path, variable: str) -> Path:
    """Makes a folder in a public place. Compiled code trusts its files, so it must be our own."""
    with writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise InputError(f"{folder} belongs to another user; {variable} names another place")
    return folder


def is_trusted(folder: Path) -> bool:
    """Says whether all that lies in a public place, on the way to the folder, is ours or root's."""
    ends = folder.absolute(), Path(os.path.realpath(folder))
    for part in {part for end in ends for part in (end, *end.parents)}:
        with suppress(OSError):  # nothing can be read from a part that is missing or closed to us
            is_public = part.parent.stat().st_mode & stat.S_IWOTH
            if is_public and part.lstat().st_uid not in (0, os.getuid()):
                return False
    return True


@contextmanager
def locked_cache(name: str) -> Iterator[Path]:
    """Yields a folder in the cache, locked so that only one process builds it at a time."""
    folder = cache_folder() / name
    with writing(f"{folder} (set RGAT_BENCH_CACHE to use another folder)"):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            yield folder


def is_writable(folder: Path) -> bool:
    """Says whether the folder can be written or made, without making it."""
    with suppress(OSError):
        TemporaryFile(dir=next(p for p in (folder, *folder.parents) if p.exists())).close()
        return True
    return False


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yields an empty folder in `parent` (by default, the temporary directory), then removes it."""
    parent = parent or Path(gettempdir())
    _remove_abandoned(parent)
    folder = Path(mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with FileLock(folder / "lock"):
            (folder / _WORK).mkdir()
            yield folder / _WORK
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def kept_folder() -> Path:
    """Creates a permanent folder for finished work that cannot be saved at its destination."""
    return Path(mkdtemp(prefix="rgat-bench-kept-"))


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # which includes the lock's timeout
            if folder.lstat().st_uid == os.getuid() and (folder / _WORK).is_dir():
                with FileLock(folder / "lock").acquire(blocking=False):
                    shutil.rmtree(folder)
