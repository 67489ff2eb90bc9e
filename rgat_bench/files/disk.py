"""Checks that a folder is writable and has space, and writes and checksums whole files."""

import hashlib
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from rgat_bench.errors import InputError, writing
from rgat_bench.files.folders import scratch_folder


def md5_of(file: Path) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with file.open("rb") as stream:
        while block := stream.read(1 << 24):
            digest.update(block)
    return digest.hexdigest()


def sync_folder(folder: Path) -> None:
    """Makes the names in a folder survive a loss of power."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(file: Path, text: str) -> None:
    partial = file.with_name(f"{file.name}.partial")
    with partial.open("w", encoding="utf-8") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(file)


def unused_name(file: Path) -> Path:
    """Returns the first unused name among name-2.ext, name-3.ext and so on."""
    names = (file.with_stem(f"{file.stem}-{number}") for number in itertools.count(2))
    return next(name for name in names if not os.path.lexists(name))


def is_within(file: Path, folder: Path) -> bool:
    return folder.resolve() in file.resolve().parents


def require_no_input(output: Path, option: str, *inputs: object, dataset: Any = None) -> None:
    """Refuses to write over a file that the command reads, under any of that file's names."""
    if not output.exists():
        return
    paths = (each for each in inputs if isinstance(each, Path) and each.exists())
    if (
        output.is_dir()
        or any(map(output.samefile, paths))
        or (dataset and dataset.has_file(output))
    ):
        raise InputError(
            f"{option} {output} is a folder, or one of the inputs, which it would overwrite"
        )


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def require_space(folder: Path, needed: int, what: str, remedy: str = "") -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        from rich.filesize import decimal  # --help imports this module, and does not need rich

        sizes = f"{decimal(needed)} and {folder} has {decimal(free)} free"
        raise InputError(f"{what} needs {sizes}{remedy}")


def require_writable(folder: Path) -> None:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()


@contextmanager
def replacing(file: Path) -> Iterator[IO[bytes]]:
    """Yields a new file, which takes this one's place only once it is whole and on disk.

    Where the file system allows, it has no name until then, so a killed process leaves nothing.
    """
    with ExitStack() as cleanup:
        try:
            descriptor = os.open(file.parent, getattr(os, "O_TMPFILE", 0) | os.O_WRONLY, 0o666)
            stream = cleanup.enter_context(os.fdopen(descriptor, "wb"))
            named = None
        except OSError:
            named = cleanup.enter_context(scratch_folder(file.parent)) / file.name
            stream = cleanup.enter_context(named.open("wb"))
        yield stream
        stream.flush()
        os.fsync(stream.fileno())
        if not named:
            named = cleanup.enter_context(scratch_folder(file.parent)) / file.name
            cleanup.callback(os.close, descriptors := os.open("/proc/self/fd", os.O_RDONLY))
            os.link(str(descriptor), named, src_dir_fd=descriptors)
        if file.exists():
            shutil.copymode(file, named)
        named.replace(file)
