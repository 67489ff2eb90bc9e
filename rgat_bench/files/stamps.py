"""Tells whether a file has been written, without reading it."""

import os
import weakref
from collections.abc import Iterable
from pathlib import Path

from rgat_bench.errors import RunError, reading


def stamps_of(files: Iterable[Path]) -> list[list[int]]:
    """Returns what no copy or archive can preserve. It also changes with a file's permissions."""
    found = []
    for file in files:
        with reading(file, "a file"):
            status = file.stat()
        found.append([status.st_ctime_ns, status.st_ino])
    return found


class MappedFiles:
    """Watches the files that answers are read from, which must not be written meanwhile.

    A mapping of such a file has other values, and a read beyond its new end kills the process. A
    file that is replaced by renaming is another file, and so does no harm.
    """

    def __init__(self) -> None:
        self.watched: list[tuple[Path, int, tuple[int, int]]] = []

    def add(self, file: Path) -> None:
        if all(file != watched for watched, *_ in self.watched):
            descriptor = os.open(file, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self.watched.append((file, descriptor, _version(descriptor)))

    def require_unchanged(self) -> None:
        for file, descriptor, version in self.watched:
            if _version(descriptor) != version:
                raise RunError(
                    f"{file} has been written since it was opened, and no copy was kept; open the "
                    "graph again, and save a new file under another name before renaming it"
                )


def _version(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
