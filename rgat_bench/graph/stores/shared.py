"""Named datasets in shared memory, which any number of processes map without copying."""

import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir
from typing import Any, Literal

import numpy as np
from filelock import FileLock, Timeout
from pydantic import BaseModel, PositiveInt
from torch import Tensor

from rgat_bench.errors import InputError, reading, writing
from rgat_bench.files.arrays import check_range, map_array
from rgat_bench.files.disk import bytes_in, is_within, require_space
from rgat_bench.files.folders import private_folder
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.features import (
    DTYPES,
    RowReader,
    array_reader,
    differs_from_fp32,
    tensor_over,
)
from rgat_bench.graph.formats import Dtype
from rgat_bench.graph.source import GraphForm, MatrixForm, evenly_spaced
from rgat_bench.graph.stores.arrays import (
    map_adjacency,
    map_table,
    write_array,
    write_rows,
    write_table,
)
from rgat_bench.graph.stores.checksums import RUN_SECONDS, damaged_files, write_checksums
from rgat_bench.graph.stores.manifests import (
    MANIFEST,
    DamagedManifestError,
    read_manifest,
    write_manifest,
)
from rgat_bench.graph.stores.prepared import fingerprint
from rgat_bench.graph.tasks import NodeTask
from rgat_bench.graph.time_order import given_places, timed_relations
from rgat_bench.graph.topology import Attribute, Graph, Relation, Schema
from rgat_bench.host import numa
from rgat_bench.records.progress import log, report_progress

_ARRAYS = ("labels", "train_nodes", "validation_nodes", "query_nodes")
_GIVEN, _WITNESSES = "given.npy", 1024
_GIVEN_PLACE = "place in the given edge index"
_GIVEN_LABELS = "given-labels.npy"
_REMEDY = "drop the store and publish it again"
_SMALL_GRAPH_EDGES = 250_000_000  # a run has time to check the structure of this many


class _Manifest(BaseModel):
    seed_type: str
    class_count: PositiveInt
    generated: bool
    feature_dtype: Dtype
    node_types: list[str]
    relations: list[Relation]
    has_self_loops: bool = True
    featureless: list[str] = []
    zero_width_types: list[str] = []
    is_users: bool = False
    has_checksums: bool = False
    """The first release wrote none."""
    is_igbh: bool | None = None
    balanced: list[str] = []
    """The node types whose columns are balanced."""
    given: Literal["all", "witnesses"] = "all"
    """Says which rows each `given.npy` holds as the user gave them."""
    given_types: list[str] = []
    flat_types: list[str] = []
    attributes: list[Attribute] = []
    other_names: list[str] = []
    matrix_form: MatrixForm | None = None
    has_edge_index: bool = True
    has_given_labels: bool = False


class _StoredTask(NodeTask):
    def __init__(self, folder: Path, manifest: _Manifest) -> None:
        self.node_type = manifest.seed_type
        self.class_count = manifest.class_count
        self._given_file = folder / _GIVEN_LABELS if manifest.has_given_labels else None
        for array in _ARRAYS:
            setattr(self, array, np.asarray(map_array(folder / f"{array}.npy")))

    def given_labels(self) -> np.ndarray | None:
        return np.asarray(map_array(self._given_file, kinds="biuf")) if self._given_file else None


class SharedDataset(Dataset):
    is_mapped = True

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

    def has_file(self, file: Path) -> bool:
        return is_within(file, self._folder)

    def origins(self) -> list[Any]:
        return [fingerprint(self._folder / MANIFEST)]

    def given_rows(self, node_type: str, lasting: bool = False) -> RowReader:
        if node_type in self._given and self._manifest.given == "all":
            return array_reader(self._given[node_type])
        return super().given_rows(node_type)

    def witnesses(self) -> dict[str, tuple[np.ndarray, Tensor]]:
        if self._manifest.given != "witnesses":
            return {}
        return {
            name: (evenly_spaced(len(self.features[name]), len(rows)), tensor_over(rows))
            for name, rows in self._given.items()
        }

    def _map(self, folder: Path, manifest: _Manifest) -> None:
        self.task = task = _StoredTask(folder, manifest)
        self.generated = manifest.generated
        self.has_self_loops = manifest.has_self_loops
        self.is_users = manifest.is_users
        self.is_igbh = not manifest.is_users if manifest.is_igbh is None else manifest.is_igbh
        self.form = GraphForm(
            featureless=frozenset(manifest.featureless),
            zero_width_types=frozenset(manifest.zero_width_types),
            flat_types=frozenset(manifest.flat_types),
            other_names=frozenset(manifest.other_names),
            matrix_form=manifest.matrix_form,
            has_edge_index=manifest.has_edge_index,
        )
        self.features = {}
        self._given: dict[str, np.ndarray] = {}
        for number, node_type in enumerate(manifest.node_types):
            place = folder / f"features-{number}"
            dtype = DTYPES[manifest.feature_dtype]
            is_balanced = node_type in manifest.balanced
            self.features[node_type] = map_table(place, dtype, (None, None), is_balanced)
            if node_type in manifest.given_types:
                self._given[node_type] = np.asarray(map_array(place / _GIVEN, kinds="biuf"))
        counts = {name: len(table) for name, table in self.features.items()}
        adjacency = {
            relation: map_adjacency(folder / f"edges-{number}", counts[relation.target])
            for number, relation in enumerate(manifest.relations)
        }
        if unknown := {relation.source for relation in adjacency} - counts.keys():
            raise InputError(f"{folder} has no features for {', '.join(unknown)}")
        check_range(task.query_nodes, counts[task.node_type], folder / "query_nodes.npy", "node")
        widths = {name: table.width for name, table in self.features.items()}
        self.schema = Schema(widths, tuple(adjacency), task.node_type)
        self.graph = Graph(counts, adjacency)
        self.attributes: dict[Attribute, np.ndarray] = {
            attribute: np.asarray(map_array(folder / f"attribute-{number}.npy", kinds="biuf"))
            for number, attribute in enumerate(manifest.attributes)
        }
        lengths: dict[str | Relation, int] = {
            r: len(edges.sources) for r, edges in adjacency.items()
        }
        lengths.update(counts.items())
        for attribute, values in self.attributes.items():
            if values.shape[:1] != (lengths.get(attribute.owner),):
                raise InputError(f"{folder} has the wrong number of rows for {attribute}")
        places = [r for r in adjacency if Attribute(r, _GIVEN_PLACE) in self.attributes]
        self.kept_places = {r: self.attributes.pop(Attribute(r, _GIVEN_PLACE)) for r in places}

    def _compare_checksums(self, seconds: float) -> None:
        if damaged := damaged_files(self._folder.rglob("*.npy"), seconds):
            raise InputError(f"{min(damaged)} is damaged; {_REMEDY}")


def publish(name: str, dataset: Dataset) -> None:
    """Publishes a store atomically. It stays until it is dropped or the machine restarts."""
    folder = _folder_of(name)
    with writing(folder), _unfinished(name) as partial, numa.interleaved():
        if folder.exists():
            raise InputError(f"store {name!r} already exists; drop it first")
        dataset.verify()  # new checksums would vouch for any damage that was copied
        arrays = {f"{array}.npy": getattr(dataset.task, array) for array in _ARRAYS}
        for number, adjacency in enumerate(dataset.graph.adjacency.values()):
            arrays |= {f"edges-{number}/{k}.npy": v for k, v in adjacency._asdict().items()}
        attributes = _attributes_to_keep(dataset)
        arrays |= {
            f"attribute-{n}.npy": dataset.stored_attribute(a) for n, a in enumerate(attributes)
        }
        if dataset.clock:  # among equal times, the order of the edges decides which are the latest
            for relation, places in given_places(
                dataset, timed_relations(dataset.clock, dataset.graph)
            ).items():
                arrays[f"attribute-{len(attributes)}.npy"] = places
                attributes.append(Attribute(relation, _GIVEN_PLACE))
        if (labels := dataset.task.given_labels()) is not None and labels.dtype.kind in "biuf":
            arrays[_GIVEN_LABELS] = labels
        tables = list(dataset.features.values())
        done = sum(array.nbytes for array in arrays.values())
        given = _rows_to_keep_as_given(dataset)
        total = done + sum(table.bytes for table in tables)
        total += sum(len(ids) * dataset.example_rows(t).nbytes for t, ids in given.items())
        require_space(partial, total, f"store {name!r}", "; a smaller --feature-dtype needs less")
        for file, array in arrays.items():
            (partial / file).parent.mkdir(exist_ok=True)
            write_array(partial / file, array)
        for number, (node_type, table) in enumerate(dataset.features.items()):
            (place := partial / f"features-{number}").mkdir()
            shape = len(table), table.width
            for step in write_table(place, shape, table.between, table.rows.dtype, table.columns):
                report_progress("Publishing", (done := done + step) / (total + 1))
            if node_type in given:
                write_rows(place / _GIVEN, dataset.given_rows(node_type), given[node_type])
        write_checksums(partial)
        manifest = _Manifest(
            seed_type=dataset.task.node_type,
            class_count=dataset.task.class_count,
            generated=dataset.generated,
            feature_dtype=dataset.feature_dtype,
            node_types=list(dataset.features),
            relations=list(dataset.graph.adjacency),
            has_self_loops=dataset.has_self_loops,
            featureless=sorted(dataset.form.featureless),
            zero_width_types=sorted(dataset.form.zero_width_types),
            is_users=dataset.is_users,
            has_checksums=True,
            is_igbh=dataset.is_igbh,
            balanced=[node_type for node_type, table in dataset.features.items() if table.columns],
            given="witnesses" if dataset.is_converted else "all",
            given_types=list(given),
            flat_types=sorted(dataset.form.flat_types),
            attributes=attributes,
            other_names=sorted(dataset.form.other_names),
            matrix_form=dataset.form.matrix_form,
            has_edge_index=dataset.form.has_edge_index,
            has_given_labels=_GIVEN_LABELS in arrays,
        )
        has_edge_data = dataset.form.matrix_form or any(each.is_of_edges for each in attributes)
        write_manifest(partial, manifest, is_extended=bool(manifest.balanced or has_edge_data))
        partial.rename(folder)
    report_progress("Publishing", 1.0)


def _attributes_to_keep(dataset: Dataset) -> list[Attribute]:
    """Added self-loops would have no rows. They are only for our own models, which read none."""
    looped = [
        r for r in dataset.schema.relations if dataset.has_self_loops and r.source == r.target
    ]
    return [attribute for attribute in dataset.attributes if attribute.owner not in looped]


def _rows_to_keep_as_given(dataset: Dataset) -> dict[str, np.ndarray]:
    """A converted store keeps a few rows, to judge the conversion by once a model is known.

    Any other keeps the tables that a module could tell from their fp32 form.
    """
    counts = {} if dataset.is_igbh else dataset.node_counts
    if dataset.is_converted:
        return {name: evenly_spaced(count, _WITNESSES) for name, count in counts.items()}
    dtypes = {name: dataset.example_rows(name).dtype for name in counts}
    return {name: np.arange(counts[name]) for name in counts if differs_from_fp32(dtypes[name])}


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
    return private_folder(root, "RGAT_BENCH_SHM")
