"""Makes folders for unfinished work. The next job removes any that a killed job left behind."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir, mkdtemp

from filelock import FileLock

_PREFIX = ".rgat-"
_WORK = "work"  # created under the lock, so an unlocked folder that contains it was abandoned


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
