"""The prepared store: what is derived from a dataset's files, made once and then mapped.

It is a set of parts, each a folder. A part exists once the manifest lists it, and is made again
when the files that it came from change.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rgat_bench.datasets.arrays import MANIFEST, SAFE_POINT, read_manifest, write_manifest
from rgat_bench.datasets.disk import bytes_in, require_space
from rgat_bench.errors import InputError, reading, writing
from rgat_bench.progress import log, timed_progress

_REMEDY = "; --prepared names another place"


@dataclass(frozen=True)
class Part:
    name: str
    origin: dict[str, Any]
    """Whatever decides its contents, as JSON."""
    size: int
    """The most bytes that it takes."""
    write: Callable[[Path], Iterator[int]]
    """Fills a folder, which may hold an interrupted attempt, and yields the bytes as it goes."""
    scratch: int = 0
    """The bytes that it writes besides, and then removes."""

    @property
    def folder_name(self) -> str:
        digest = hashlib.sha256(json.dumps(self.origin, sort_keys=True).encode()).hexdigest()
        return f"{self.name}.{digest[:12]}"


def space_for(parts: Sequence[Part]) -> int:
    return sum(part.size for part in parts) + max(part.scratch for part in parts)


def fingerprint(*files: Path) -> dict[str, list[int]]:
    found = {}
    for file in files:
        with reading(file, "a file"):
            status = file.stat()
        found[f"{file.parent.name}/{file.name}"] = [status.st_size, status.st_mtime_ns]
    return found


class PreparedStore:
    def __init__(self, folder: Path, source: Path) -> None:
        self.folder, self._source = folder, str(source)

    def missing(self, parts: Sequence[Part]) -> list[Part]:
        listed = self._listed()
        return [part for part in parts if not self._is_whole(part, listed.get(part.name))]

    def ensure(self, parts: Sequence[Part]) -> list[Path]:
        """The parts' folders. A store that has them all is only read."""
        if self.missing(parts):
            with writing(self.folder):
                self.folder.mkdir(parents=True, exist_ok=True)
                with self._lock():
                    self._build(self.missing(parts))
        return [self.folder / part.folder_name for part in parts]

    def _lock(self) -> Any:
        lock = FileLock(self.folder / "lock")
        try:
            return lock.acquire(blocking=False)
        except Timeout:
            log.info("Waiting for another process that is preparing %s.", self.folder)
            return lock.acquire()

    def _build(self, parts: Sequence[Part]) -> None:
        if not parts:
            return
        listed = self._listed()
        for part in parts:
            if entry := listed.pop(part.name, None):
                source = entry.get("source", self._source)
                if source != self._source and Path(source).exists():
                    raise InputError(f"{self.folder} is the prepared store of {source}{_REMEDY}")
                log.info("%s is out of date or damaged, so it is prepared again.", part.name)
        write_manifest(self.folder, {"parts": listed})
        begun = sum(self._clear(part) for part in parts)
        require_space(self.folder, space_for(parts) - begun, "preparing the dataset", _REMEDY)
        log.info("Preparing %d parts of the dataset, once, in %s.", len(parts), self.folder)

        done, total = 0, 1 + sum(part.size + part.scratch for part in parts)
        report = timed_progress("Preparing")
        for part in parts:
            (folder := self.folder / part.folder_name).mkdir(exist_ok=True)
            for step in part.write(folder):
                report(min((done := done + step) / total, 0.99))
            sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
            listed[part.name] = {
                "folder": folder.name,
                "origin": part.origin,
                "files": sizes,
                "source": self._source,
            }
            write_manifest(self.folder, {"parts": listed})
        report(1.0)

    def _clear(self, part: Part) -> int:
        """Removes other versions of the part. Returns the bytes of an attempt that may resume."""
        own = self.folder / part.folder_name
        for folder in self.folder.glob(f"{part.name}.{'[0-9a-f]' * 12}"):
            if folder != own or not (folder / SAFE_POINT).exists():
                shutil.rmtree(folder)  # a process that has its files mapped keeps them
        return bytes_in(own)

    def _is_whole(self, part: Part, entry: dict[str, Any] | None) -> bool:
        if entry is None or entry["folder"] != part.folder_name:
            return False
        files = {self.folder / entry["folder"] / name: n for name, n in entry["files"].items()}
        return all(file.exists() and file.stat().st_size == n for file, n in files.items())

    def _listed(self) -> dict[str, Any]:
        return read_manifest(self.folder)["parts"] if (self.folder / MANIFEST).exists() else {}
