"""Fetches one file from its mirrors. It resumes what was cut off, and checks it as it arrives."""

import hashlib
from collections.abc import Generator, Iterator, Sequence
from http import HTTPStatus
from pathlib import Path

import requests

from rgat_bench.records.progress import log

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


class Transfer:
    def __init__(self, urls: Sequence[str], file: Path, md5: str | None) -> None:
        self._urls = urls
        self._file = file
        self._partial = partial_of(file)
        self._md5 = md5
        self._digest = hashlib.md5(usedforsecurity=False)
        self.size = size_at(urls)
        self.fetched = self._partial.stat().st_size if self._partial.exists() else 0
        self.failures: list[str] = []
        """Has each mirror's fault, if none has given the file."""

    def steps(self) -> Generator[None, None, None]:
        """Yields before it writes each block, so it may be abandoned while it waits for one."""
        log.info("Fetching %s.", self._file)
        self._partial.parent.mkdir(parents=True, exist_ok=True)
        self._partial.touch()
        with self._partial.open("rb") as earlier:
            while self._md5 and (block := earlier.read(_BLOCK_BYTES)):
                self._digest.update(block)
                yield
        failures = []
        for url in self._urls:
            try:
                yield from self._fetch_rest(url)
                yield
                if self._md5 and (found := self._digest.hexdigest()) != self._md5:
                    self._start_again()
                    raise _BadMirrorError(f"the md5 is {found}, not {self._md5}")
            except (requests.RequestException, _BadMirrorError) as error:
                failures.append(f"{url}: {error}")
                if url != self._urls[-1]:
                    log.warning("%s. Trying the next mirror.", failures[-1])
            else:
                self._partial.rename(self._file)
                return
        self.failures = failures

    def _fetch_rest(self, url: str) -> Iterator[None]:
        """Keeps resuming for as long as each attempt gets further."""
        while True:
            before = self.fetched
            try:
                return (yield from self._append(url))
            except requests.RequestException:
                if self.fetched <= before:
                    raise

    def _append(self, url: str) -> Iterator[None]:
        have = self.fetched
        headers = _AS_STORED | {"Range": f"bytes={have}-"}
        with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as reply:
            yield
            span = reply.headers.get("Content-Range", "")
            if reply.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                if span in (f"bytes */{have}", ""):
                    return
                self._start_again()
                raise _BadMirrorError("its file is shorter than the part already fetched")
            reply.raise_for_status()
            if reply.status_code != HTTPStatus.PARTIAL_CONTENT:
                self._start_again()
            elif not span.startswith(f"bytes {have}-"):
                raise _BadMirrorError(f"it sent {span!r} when asked for byte {have} on")
            with self._partial.open("ab") as stream:
                for block in reply.iter_content(_BLOCK_BYTES):
                    yield
                    stream.write(block)
                    stream.flush()
                    self._digest.update(block)
                    self.fetched += len(block)

    def _start_again(self) -> None:
        self._partial.write_bytes(b"")
        self._digest = hashlib.md5(usedforsecurity=False)
        self.fetched = 0
