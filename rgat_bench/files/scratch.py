"""Folders for unfinished work. What a killed job leaves, the next job in that place removes."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir, mkdtemp

from filelock import FileLock

_PREFIX = ".rgat-"
_WORK = "work"  # made once the lock is held, so that a folder that has it and no holder is dead


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """An empty folder under `parent`, or among the temporary files, that is gone afterwards."""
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
    """A new folder, which nothing removes, for finished work that cannot go where it should."""
    return Path(mkdtemp(prefix="rgat-bench-kept-"))


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # which includes the lock's timeout
            if folder.lstat().st_uid == os.getuid() and (folder / _WORK).is_dir():
                with FileLock(folder / "lock").acquire(blocking=False):
                    shutil.rmtree(folder)
