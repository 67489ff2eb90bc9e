"""Fetches or resumes one file, which gets its final name only when complete and verified."""

import time
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

import requests

from rgat_bench.errors import RunError
from rgat_bench.files.disk import md5_of
from rgat_bench.progress import log, report_progress

_TIMEOUT_SECONDS = 60
_BLOCK_BYTES = 1 << 20
_AS_STORED = {"Accept-Encoding": "identity"}  # so that ranges count the file's own bytes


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
    partial, failures = partial_of(file), []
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
        length, got, start = int(reply.headers.get("Content-Length", 0)), 0, time.monotonic()
        first, task = have * resumes, f"{partial.parent.name}/{partial.stem}"
        with partial.open("ab" if resumes else "wb") as stream:
            for block in reply.iter_content(_BLOCK_BYTES):
                got += stream.write(block)
                if length:
                    left = (time.monotonic() - start) * (length / got - 1)
                    report_progress(task, (first + got) / (first + length), left)
