"""Fetches a source's files from its mirrors, resuming what was cut off and checking each."""

import shutil
import tarfile
import time
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

import requests
from filelock import FileLock

from rgat_bench.datasets.downloads.sources import SOURCES, Source
from rgat_bench.datasets.igbh.layout import GENERATED_MARKER
from rgat_bench.errors import InputError, RunError, writing
from rgat_bench.files.disk import md5_of, require_space
from rgat_bench.records.progress import log, report_progress

_MAX_RECHECK_BYTES = 10**10  # bytes; reading terabytes again at each resume would take hours
_TIMEOUT_SECONDS = 60
_BLOCK_BYTES = 1 << 20
_AS_STORED = {"Accept-Encoding": "identity"}  # so that ranges count the file's own bytes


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
    wanted = {}
    needed = source.unpacked_bytes
    for name, md5 in source.files.items():
        file = folder / name
        urls = [f"{mirror.rstrip('/')}/{name}" for mirror in mirrors]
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


class _BadMirrorError(Exception):
    pass


def partial_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.partial")


def size_at(urls: Sequence[str]) -> int:
    """Returns the file's size, or 0 if no mirror reports it."""
    for url in urls:
        try:
            reply = requests.head(
                url, headers=_AS_STORED, timeout=_TIMEOUT_SECONDS, allow_redirects=True
            )
        except requests.RequestException:
            continue
        if reply.ok:
            return int(reply.headers.get("Content-Length", 0))
    return 0


def fetch(urls: Sequence[str], file: Path, md5: str | None) -> None:
    partial = partial_of(file)
    failures = []
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    for url in urls:
        try:
            _fetch_rest(url, partial)
            if md5 and (found := md5_of(partial)) != md5:
                partial.write_bytes(b"")
                raise _BadMirrorError(f"the md5 is {found}, not {md5}")
        except (requests.RequestException, _BadMirrorError) as error:
            failures.append(f"{url}: {error}")
            if url != urls[-1]:
                log.warning("%s. Trying the next mirror.", failures[-1])
        else:
            partial.rename(file)
            return
    raise RunError(
        "no mirror gave the file; running this again resumes\n  " + "\n  ".join(failures)
    )


def _fetch_rest(url: str, partial: Path) -> None:
    """Keeps resuming for as long as each attempt gets further."""
    while True:
        before = partial.stat().st_size
        try:
            return _append(url, partial)
        except requests.RequestException:
            if partial.stat().st_size <= before:
                raise


def _append(url: str, partial: Path) -> None:
    have = partial.stat().st_size
    headers = _AS_STORED | {"Range": f"bytes={have}-"}
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as reply:
        span = reply.headers.get("Content-Range", "")
        if reply.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            if span in (f"bytes */{have}", ""):
                return
            partial.write_bytes(b"")
            raise _BadMirrorError("its file is shorter than the part already fetched")
        reply.raise_for_status()
        resumes = reply.status_code == HTTPStatus.PARTIAL_CONTENT
        if resumes and not span.startswith(f"bytes {have}-"):
            raise _BadMirrorError(f"it sent {span!r} when asked for byte {have} on")
        length = int(reply.headers.get("Content-Length", 0))
        got = 0
        start = time.monotonic()
        first = have * resumes
        task = f"{partial.parent.name}/{partial.stem}"
        with partial.open("ab" if resumes else "wb") as stream:
            for block in reply.iter_content(_BLOCK_BYTES):
                got += stream.write(block)
                if length:
                    left = (time.monotonic() - start) * (length / got - 1)
                    report_progress(task, (first + got) / (first + length), left)
