"""Fetches the files of a source that are not there yet, several at once, and unpacks an archive."""

import shutil
import tarfile
import time
from contextlib import closing
from pathlib import Path

from filelock import FileLock

from rgat_bench.datasets.downloads.sources import SOURCES, Source
from rgat_bench.datasets.downloads.transfer import Transfer, partial_of, size_at
from rgat_bench.datasets.igbh.layout import GENERATED_MARKER
from rgat_bench.errors import InputError, RunError, writing
from rgat_bench.files.disk import md5_of, require_space
from rgat_bench.host.parallel import steps_of_all
from rgat_bench.records.progress import log, report_progress

_MAX_RECHECK_BYTES = 10**10  # bytes; reading terabytes again at each resume would take hours
_FILES_AT_ONCE = 8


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
    transfers = []
    for name, md5 in source.files.items():
        file = folder / name
        urls = [f"{mirror.rstrip('/')}/{name}" for mirror in mirrors]
        if file.exists():
            _check_existing(file, md5, urls)
        else:
            transfers.append(Transfer(urls, file, md5))
    folder.mkdir(parents=True, exist_ok=True)
    left = sum(transfer.size - transfer.fetched for transfer in transfers)
    require_space(folder, source.unpacked_bytes + left, "the download")
    transfers.sort(key=lambda transfer: -transfer.size)  # the largest decides when all is done
    total = sum(transfer.size for transfer in transfers)
    start = time.monotonic()
    # A stalled connection must not hold up Ctrl-C.
    with closing(
        steps_of_all([each.steps() for each in transfers], _FILES_AT_ONCE, False)
    ) as steps:
        for _ in steps:
            still_left = max(0, total - sum(transfer.fetched for transfer in transfers))
            if still_left < left:
                seconds = (time.monotonic() - start) * still_left / (left - still_left)
                report_progress("Downloading", 1 - still_left / total, seconds)
    if failures := [failure for transfer in transfers for failure in transfer.failures]:
        raise RunError(
            "no mirror gave the file; running this again resumes\n  " + "\n  ".join(failures)
        )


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
