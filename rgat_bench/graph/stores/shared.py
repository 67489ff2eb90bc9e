"""Named datasets in shared memory, which any number of processes map without copying."""

import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir

import numpy as np
from filelock import FileLock, Timeout
from pydantic import BaseModel, PositiveInt

from rgat_bench.errors import InputError, reading, writing
from rgat_bench.files.arrays import check_range, map_array
from rgat_bench.files.disk import bytes_in, require_space
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.features import DTYPES
from rgat_bench.graph.formats import FeatureDtype
from rgat_bench.graph.stores.arrays import map_adjacency, map_table, write_array, write_table
from rgat_bench.graph.stores.checksums import RUN_SECONDS, damaged_files, write_checksums
from rgat_bench.graph.stores.manifests import (
    MANIFEST,
    DamagedManifestError,
    read_manifest,
    write_manifest,
)
from rgat_bench.graph.topology import Graph, Relation
from rgat_bench.progress import log, report_progress

_ARRAYS = ("labels", "train_nodes", "validation_nodes", "query_nodes")
_REMEDY = "drop the store and publish it again"
_SMALL_GRAPH_EDGES = 250_000_000  # a run has time to check the structure of this many


class _Manifest(BaseModel):
    seed_type: str
    class_count: PositiveInt
    generated: bool
    feature_dtype: FeatureDtype
    node_types: list[str]
    relations: list[Relation]
    has_self_loops: bool = True
    featureless: list[str] = []
    is_users: bool = False
    has_checksums: bool = False
    """The first release wrote none."""


class SharedDataset(Dataset):
    def __init__(self, name: str) -> None:
        self._folder = folder = _folder_of(name)
        if not folder.exists():
            raise InputError(f"there is no store {name!r}; `store list` shows those that exist")
        try:
            self._manifest = read_manifest(folder, _Manifest)
        except DamagedManifestError as error:
            raise InputError(f"{error}; {_REMEDY}") from None
        try:
            with reading(folder, "a whole store"):
                self._map(folder, self._manifest)
        except InputError as error:
            raise InputError(f"{error}; {_REMEDY}") from None
        if self._manifest.has_checksums:
            self._compare_checksums(RUN_SECONDS)
        elif sum(len(a.sources) for a in self.graph.adjacency.values()) < _SMALL_GRAPH_EDGES:
            self.graph.require_sound()

    def verify(self) -> None:
        if self._manifest.has_checksums:
            self._compare_checksums(math.inf)
        else:
            self.graph.require_sound()
            log.warning("%s has no checksums, so only its structure was verified.", self._folder)

    def _map(self, folder: Path, manifest: _Manifest) -> None:
        self.seed_type, self.class_count = manifest.seed_type, manifest.class_count
        self.generated, self.has_self_loops = manifest.generated, manifest.has_self_loops
        self.featureless, self.is_users = frozenset(manifest.featureless), manifest.is_users
        for array in _ARRAYS:
            setattr(self, array, np.asarray(map_array(folder / f"{array}.npy")))
        self.features = {}
        for number, node_type in enumerate(manifest.node_types):
            place, dtype = folder / f"features-{number}", DTYPES[manifest.feature_dtype]
            self.features[node_type] = map_table(place, dtype, (None, None))
        counts = {name: len(table) for name, table in self.features.items()}
        adjacency = {
            relation: map_adjacency(folder / f"edges-{number}", counts[relation.target])
            for number, relation in enumerate(manifest.relations)
        }
        if unknown := {relation.source for relation in adjacency} - counts.keys():
            raise InputError(f"{folder} has no features for {', '.join(unknown)}")
        check_range(self.query_nodes, counts[self.seed_type], folder / "query_nodes.npy", "node")
        self.graph = Graph(counts, adjacency)

    def _compare_checksums(self, seconds: float) -> None:
        if damaged := damaged_files(self._folder.rglob("*.npy"), seconds):
            raise InputError(f"{min(damaged)} is damaged; {_REMEDY}")


def publish(name: str, dataset: Dataset) -> None:
    """Publishes a store atomically. It stays until it is dropped or the machine restarts."""
    folder = _folder_of(name)
    with writing(folder), _unfinished(name) as partial:
        if folder.exists():
            raise InputError(f"store {name!r} already exists; drop it first")
        dataset.verify()  # new checksums would vouch for any damage that was copied
        arrays = {f"{array}.npy": getattr(dataset, array) for array in _ARRAYS}
        for number, adjacency in enumerate(dataset.graph.adjacency.values()):
            arrays |= {f"edges-{number}/{k}.npy": v for k, v in adjacency._asdict().items()}
        tables = list(dataset.features.values())
        done = sum(array.nbytes for array in arrays.values())
        total = done + sum(table.bytes for table in tables)
        require_space(partial, total, f"store {name!r}", "; a smaller --feature-dtype needs less")
        for file, array in arrays.items():
            (partial / file).parent.mkdir(exist_ok=True)
            write_array(partial / file, array)
        for number, table in enumerate(tables):
            (place := partial / f"features-{number}").mkdir()
            for step in write_table(
                place, (len(table), table.width), table.between, table.rows.dtype
            ):
                report_progress("Publishing", (done := done + step) / (total + 1))
        write_checksums(partial)
        manifest = _Manifest(
            seed_type=dataset.seed_type,
            class_count=dataset.class_count,
            generated=dataset.generated,
            feature_dtype=dataset.feature_dtype,
            node_types=list(dataset.features),
            relations=list(dataset.graph.adjacency),
            has_self_loops=dataset.has_self_loops,
            featureless=sorted(dataset.featureless),
            is_users=dataset.is_users,
            has_checksums=True,
        )
        write_manifest(partial, manifest)
        partial.rename(folder)
    report_progress("Publishing", 1.0)


def drop(name: str) -> None:
    """Removes a store. Its memory is freed when the last process that has it mapped ends."""
    folder = _folder_of(name)
    with writing(folder), _unfinished(name) as partial:
        if not folder.exists():
            raise InputError(f"there is no store {name!r}")
        folder.replace(partial)


def sizes() -> dict[str, int]:
    """Returns the size of each store in bytes."""
    return {
        file.parent.name: bytes_in(file.parent)
        for file in sorted(shared_memory_folder().glob(f"[!.]*/{MANIFEST}"))
    }


def remove_unfinished() -> None:
    """Removes the unfinished stores that crashed publishers left."""
    for partial in shared_memory_folder().glob(".*.partial"):
        with suppress(InputError), _unfinished(partial.stem.removeprefix(".")):
            pass


@contextmanager
def _unfinished(name: str) -> Iterator[Path]:
    """Yields an empty folder that only this process uses, and removes it afterwards."""
    partial = shared_memory_folder() / f".{name}.partial"
    try:
        lock = FileLock(partial.with_suffix(".lock")).acquire(blocking=False)
    except Timeout:
        raise InputError(f"another process is publishing store {name!r}") from None
    with lock:
        try:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            yield partial
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _folder_of(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise InputError(f"{name!r} is not a store's name: use letters, digits, '.', '_' and '-'")
    return shared_memory_folder() / name


def shared_memory_folder() -> Path:
    memory = "/dev/shm" if Path("/dev/shm").is_dir() else gettempdir()
    root = Path(os.environ.get("RGAT_BENCH_SHM") or f"{memory}/rgat-bench-{os.getuid()}")
    with writing(root):
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if root.stat().st_uid != os.getuid():  # compiled code trusts what a store holds
        raise InputError(f"{root} belongs to another user; RGAT_BENCH_SHM names another place")
    return root
