"""The prepared store holds arrays that are derived from a dataset once, and then mapped.

It is a set of parts, each a folder. A part exists once the manifest lists it, and is made again
when the files that it came from change, or when it is found to be damaged.
"""

import hashlib
import json
import math
import shutil
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from rgat_bench.errors import InputError, reading, writing
from rgat_bench.files.disk import bytes_in, is_within, require_space, unused_name, write_atomically
from rgat_bench.files.stamps import stamps_of
from rgat_bench.graph.stores.arrays import SAFE_POINT
from rgat_bench.graph.stores.checksums import RUN_SECONDS, SUFFIX, damaged_files, write_checksums
from rgat_bench.graph.stores.freshness import STAMPS, has_its_stamps, renew_stamps
from rgat_bench.graph.stores.manifests import (
    MANIFEST,
    DamagedManifestError,
    read_manifest,
    write_manifest,
)
from rgat_bench.host import numa
from rgat_bench.host.parallel import steps_of_all
from rgat_bench.records.progress import log, timed_progress

BALANCED = "balanced"
"""Starts the name of a part whose columns are balanced."""
_MIN_VERIFY_SECONDS = 0.5  # for verifying the features, if the graph has used up the time
_STRUCTURE_BYTES_PER_SECOND = 5e8
_REMEDY = "; --prepared names another place"


@dataclass(frozen=True)
class StorePart:
    name: str
    origin: dict[str, Any]
    """JSON that changes whenever the part's contents would."""
    size: int
    """The maximum size of the part, in bytes."""
    write: Callable[[Path], Iterator[int]]
    """Fills a folder, which may hold an interrupted attempt, and yields the bytes as it goes."""
    check: Callable[[Path, bool], bool]
    """Checks the arrays' types and shapes and, if its second argument is true, their values."""
    scratch: int = 0
    """The bytes of temporary files that writing the part needs."""
    files: Sequence[Path] = ()
    """The part comes from these, of which `origin` has only the size and time."""
    matches_source: Callable[[Path], bool] = lambda folder: True
    """Reads all of the part and of those files, and says whether they agree."""

    @property
    def folder_name(self) -> str:
        digest = hashlib.sha256(json.dumps(self.origin, sort_keys=True).encode()).hexdigest()
        return f"{self.name}.{digest[:12]}"


def space_for(parts: Sequence[StorePart]) -> int:
    return sum(part.size for part in parts) + max(part.scratch for part in parts)


def fingerprint(*files: Path) -> dict[str, list[int]]:
    found = {}
    for file in files:
        with reading(file, "a file"):
            status = file.stat()
        found[f"{file.parent.name}/{file.name}"] = [status.st_size, status.st_mtime_ns]
    return found


class _Entry(BaseModel):
    folder: str
    origin: dict[str, Any]
    files: dict[Annotated[str, Field(pattern=r"^\w[\w.]{0,30}$")], int]
    source: Annotated[str, Field(pattern=r"^[^\x00]*$")] | None = None

    @property
    def has_checksums(self) -> bool:
        """The first release wrote none."""
        return any(name.endswith(SUFFIX) for name in self.files)


class _Manifest(BaseModel):
    parts: dict[str, _Entry]


class PreparedStore:
    def __init__(self, folder: Path, source: Path, lanes: int = 1) -> None:
        """It builds up to `lanes` parts at once."""
        self._lanes = lanes
        self.folder = folder
        self._source = str(source)
        self._seconds_left = RUN_SECONDS

    def missing(self, parts: Sequence[StorePart]) -> list[StorePart]:
        listed = self._listed()
        return [part for part in parts if not self._is_complete(part, listed.get(part.name))]

    def damaged(self, parts: Sequence[StorePart], seconds: float = math.inf) -> list[StorePart]:
        """Lists the parts that exist but are damaged, as far as `seconds` allows checking."""
        deadline = time.monotonic() + seconds
        listed = self._listed()
        damaged = []
        arrays = dict[Path, StorePart]()
        for part in (part for part in parts if self._is_complete(part, listed.get(part.name))):
            entry = listed[part.name]
            folder = self.folder / part.folder_name
            has_time = part.size < _STRUCTURE_BYTES_PER_SECOND * (deadline - time.monotonic())
            is_sound = _passes_check(part, folder, has_time and not entry.has_checksums)
            if not (is_sound and _is_fresh(part, folder)):
                damaged.append(part)
            elif entry.has_checksums:
                arrays |= {folder / name: part for name in entry.files if name.endswith(".npy")}
        damaged += [arrays[file] for file in damaged_files(arrays, deadline - time.monotonic())]
        return [part for part in parts if part in damaged]

    def has_file(self, file: Path) -> bool:
        own = [self.folder / entry.folder for entry in self._listed().values()]
        return file.resolve() == (self.folder / MANIFEST).resolve() or any(
            is_within(file, folder) for folder in own
        )

    def lacks_checksums(self, parts: Sequence[StorePart]) -> str | None:
        """Returns a warning for the user if some of the parts have no checksums."""
        listed = self._listed()
        if all(listed[part.name].has_checksums for part in parts if part.name in listed):
            return None
        return (
            f"{self.folder} has parts from before stores had checksums, so only their structure "
            "was verified; delete it and prepare again to add them"
        )

    def ensure(self, parts: Sequence[StorePart], verify_all: bool = False) -> list[Path]:
        """Builds missing or damaged parts, and returns all the folders. Otherwise it only reads."""
        start = time.monotonic()
        stamps = self._modified_times(parts)
        damaged = self.damaged(parts, math.inf if verify_all else self._seconds_left)
        self._seconds_left = max(
            _MIN_VERIFY_SECONDS, self._seconds_left - (time.monotonic() - start)
        )
        if damaged or self.missing(parts):
            with writing(self.folder):
                self.folder.mkdir(parents=True, exist_ok=True)
                with self._lock():
                    now = self._modified_times(parts)
                    missing = self.missing(parts)
                    # Another process may have rebuilt a damaged part meanwhile.
                    missing += [part for part in damaged if now[part.name] == stamps[part.name]]
                    self._build([part for part in parts if part in missing])
        return [self.folder / part.folder_name for part in parts]

    def _modified_times(self, parts: Sequence[StorePart]) -> dict[str, int | None]:
        folders = {part.name: self.folder / part.folder_name for part in parts}
        return {name: f.stat().st_mtime_ns if f.exists() else None for name, f in folders.items()}

    def _lock(self) -> Any:
        lock = FileLock(self.folder / "lock")
        try:
            return lock.acquire(blocking=False)
        except Timeout:
            log.info("Waiting for another process that is preparing %s.", self.folder)
            return lock.acquire()

    def _build(self, parts: Sequence[StorePart]) -> None:
        if not parts:
            return
        listed = self._listed(may_set_aside=True)
        for part in parts:
            if entry := listed.pop(part.name, None):
                source = entry.source or self._source
                if source != self._source and Path(source).exists():
                    raise InputError(f"{self.folder} is the prepared store of {source}{_REMEDY}")
                message = "%s no longer matches its source, so it is prepared again."
                log.warning(message, part.name)
        self._list(listed)
        resumed_bytes = sum(self._clear(part) for part in parts)
        require_space(
            self.folder, space_for(parts) - resumed_bytes, "preparing the dataset", _REMEDY
        )
        log.info("Preparing the dataset, once, in %s.", self.folder)

        done = 0
        total = 1 + sum(part.size + part.scratch for part in parts)
        report = timed_progress("Preparing")
        entries: dict[str, _Entry] = {}
        largest_first = sorted(parts, key=lambda part: -(part.size + part.scratch))
        jobs = [self._write(part) for part in largest_first]
        lanes = self._lanes_that_fit(parts, resumed_bytes)
        with numa.interleaved(), closing(steps_of_all(jobs, lanes)) as steps:
            for step in steps:
                if isinstance(step, int):
                    report(min((done := done + step) / total, 0.99))
                else:
                    entries |= step
                    self._list(
                        listed | {p.name: entries[p.name] for p in parts if p.name in entries}
                    )
        report(1.0)

    def _write(self, part: StorePart) -> Generator[int | dict[str, _Entry], None, None]:
        """Yields the bytes of each step, and last the part's entry for the manifest."""
        (folder := self.folder / part.folder_name).mkdir(exist_ok=True)
        if part.files and not (folder / STAMPS).exists():
            write_atomically(folder / STAMPS, json.dumps(stamps_of(part.files)))
        yield from part.write(folder)
        write_checksums(folder)
        sizes = {file.name: file.stat().st_size for file in folder.iterdir() if file.name != STAMPS}
        entry = _Entry(folder=folder.name, origin=part.origin, files=sizes, source=self._source)
        yield {part.name: entry}

    def _lanes_that_fit(self, parts: Sequence[StorePart], resumed_bytes: int) -> int:
        """Each part that is being sorted has a scratch file."""
        room = shutil.disk_usage(self.folder).free + resumed_bytes - sum(p.size for p in parts)
        scratches = sorted((part.scratch for part in parts), reverse=True)[: self._lanes]
        return max(1, sum(needed <= room for needed in accumulate(scratches)))

    def _list(self, parts: dict[str, _Entry]) -> None:
        is_balanced = any(name.startswith(BALANCED) for name in parts)
        write_manifest(self.folder, _Manifest(parts=parts), is_balanced)

    def _clear(self, part: StorePart) -> int:
        """Removes other versions of the part. Returns the bytes of an attempt that may resume."""
        own = self.folder / part.folder_name
        for folder in self.folder.glob(f"{part.name}.{'[0-9a-f]' * 12}"):
            may_resume = folder == own and (folder / SAFE_POINT).exists()
            if not (may_resume and has_its_stamps(folder, part.files)):
                shutil.rmtree(folder)  # a process that has its files mapped keeps them
        return bytes_in(own)

    def _is_complete(self, part: StorePart, entry: _Entry | None) -> bool:
        if entry is None or entry.folder != part.folder_name:
            return False
        files = {self.folder / entry.folder / name: size for name, size in entry.files.items()}
        return all(file.exists() and file.stat().st_size == n for file, n in files.items())

    def _listed(self, may_set_aside: bool = False) -> dict[str, _Entry]:
        """A damaged manifest lists nothing. It is kept, since it may be some other program's."""
        file = self.folder / MANIFEST
        try:
            return read_manifest(self.folder, _Manifest).parts if file.exists() else {}
        except DamagedManifestError as error:
            if may_set_aside:
                kept = file.rename(unused_name(file))
                log.warning("%s, so it is kept as %s and the store is rebuilt.", error, kept.name)
            return {}


def _is_fresh(part: StorePart, folder: Path) -> bool:
    if has_its_stamps(folder, part.files):
        return True
    log.info("%s may have changed, so it is compared with the store, once.", part.files[-1])
    stamps = stamps_of(part.files)
    if is_fresh := part.matches_source(folder):
        renew_stamps(folder, stamps)
    return is_fresh


def _passes_check(part: StorePart, folder: Path, reads_values: bool) -> bool:
    try:
        return part.check(folder, reads_values)
    except InputError:
        return False
