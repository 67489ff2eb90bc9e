"""Fetches all of a dataset's files that are not yet there, and unpacks an archive."""

import shutil
import tarfile
from pathlib import Path

from filelock import FileLock

from rgat_bench.datasets.downloads.sources import SOURCES, Source
from rgat_bench.datasets.downloads.transfer import fetch, partial_of, size_at
from rgat_bench.datasets.igbh.layout import GENERATED_MARKER
from rgat_bench.errors import InputError, RunError, writing
from rgat_bench.files.disk import md5_of, require_space
from rgat_bench.progress import log

_MAX_RECHECK_BYTES = 10**10  # bytes; reading terabytes again at each resume would take hours


def fetch_source(name: str, root: Path, mirrors: tuple[str, ...] | None) -> Path:
    source = SOURCES[name]
    mirrors = mirrors or source.mirrors
    destination = root / source.folder
    if (destination / "processed" / GENERATED_MARKER).exists():
        raise InputError(f"{destination} holds a generated graph; choose another --output")
    with writing(root):
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / ".download.lock"):
            if not source.unpacked_bytes:
                _fetch_all(source, mirrors, destination)
            elif not (destination / "processed").exists():
                _fetch_all(source, mirrors, root)
                _unpack(root / next(iter(source.files)), destination)
    return destination / next(iter(source.files)) if name == "checkpoint" else destination


def _fetch_all(source: Source, mirrors: tuple[str, ...], folder: Path) -> None:
    wanted, needed = {}, source.unpacked_bytes
    for name, md5 in source.files.items():
        file, urls = folder / name, [f"{mirror.rstrip('/')}/{name}" for mirror in mirrors]
        if file.exists():
            _check_existing(file, md5, urls)
            continue
        wanted[file] = urls, md5
        needed += size_at(urls) - (
            partial.stat().st_size if (partial := partial_of(file)).exists() else 0
        )
    folder.mkdir(parents=True, exist_ok=True)
    require_space(folder, needed, "the download")
    for file, (urls, md5) in wanted.items():
        log.info("Fetching %s.", file)
        fetch(urls, file, md5)


def _check_existing(file: Path, md5: str | None, urls: list[str]) -> None:
    """Checks a file that is already there, since another tool may have left it truncated."""
    size = file.stat().st_size
    by_checksum = md5 is not None and size <= _MAX_RECHECK_BYTES
    if md5_of(file) != md5 if by_checksum else size_at(urls) not in (0, size):
        raise InputError(
            f"{file} is not the published file: remove it, or if it was cut off, "
            f"rename it {partial_of(file).name} to resume"
        )


def _unpack(archive: Path, destination: Path) -> None:
    log.info("Unpacking %s.", archive)
    scratch = archive.with_name(f".{destination.name}.unpacking")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with tarfile.open(archive) as members:
            members.extractall(scratch, filter="data")
        if not (found := list(scratch.rglob("processed"))):
            raise tarfile.TarError("it has no `processed` folder")
        destination.mkdir(exist_ok=True)
        found[0].rename(destination / "processed")
    except (tarfile.TarError, EOFError) as error:
        raise RunError(f"cannot unpack {archive}: {error}") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    archive.unlink()
