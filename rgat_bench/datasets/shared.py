"""Named datasets in shared memory, which any number of processes map without copying."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir

import numpy as np
from filelock import FileLock, Timeout

from rgat_bench.datasets.arrays import (
    MANIFEST,
    map_adjacency,
    map_table,
    read_manifest,
    write_array,
    write_manifest,
    write_table,
)
from rgat_bench.datasets.dataset import Dataset
from rgat_bench.datasets.disk import bytes_in, require_space
from rgat_bench.datasets.features import DTYPES
from rgat_bench.datasets.files import map_array
from rgat_bench.datasets.graph import Graph, Relation
from rgat_bench.errors import InputError, writing
from rgat_bench.progress import report_progress

_ARRAYS = ("labels", "train_nodes", "validation_nodes", "query_nodes")


class SharedDataset(Dataset):
    def __init__(self, name: str) -> None:
        folder = _folder_of(name)
        if not folder.exists():
            raise InputError(f"there is no store {name!r}; `store list` shows those that exist")
        manifest = read_manifest(folder)
        self.seed_type, self.class_count = manifest["seed_type"], manifest["class_count"]
        self.generated = manifest["generated"]
        for array in _ARRAYS:
            setattr(self, array, np.asarray(map_array(folder / f"{array}.npy")))
        self.features = {
            node_type: map_table(folder / f"features-{number}", DTYPES[manifest["feature_dtype"]])
            for number, node_type in enumerate(manifest["node_types"])
        }
        adjacency = {
            Relation(*relation): map_adjacency(folder / f"edges-{number}")
            for number, relation in enumerate(manifest["relations"])
        }
        self.graph = Graph({name: len(table) for name, table in self.features.items()}, adjacency)


def publish(name: str, dataset: Dataset) -> None:
    """The store appears whole or not at all, and stays until it is dropped or a reboot."""
    folder = _folder_of(name)
    with writing(folder), _unfinished(name) as partial:
        if folder.exists():
            raise InputError(f"store {name!r} already exists; drop it first")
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
        manifest = {
            "seed_type": dataset.seed_type,
            "class_count": dataset.class_count,
            "generated": dataset.generated,
            "feature_dtype": dataset.feature_dtype,
            "node_types": list(dataset.features),
            "relations": list(dataset.graph.adjacency),
        }
        write_manifest(partial, manifest)
        partial.rename(folder)
    report_progress("Publishing", 1.0)


def drop(name: str) -> None:
    """Attached processes carry on; the memory is freed when the last of them ends."""
    folder = _folder_of(name)
    with writing(folder), _unfinished(name) as partial:
        if not folder.exists():
            raise InputError(f"there is no store {name!r}")
        folder.replace(partial)


def sizes() -> dict[str, int]:
    """Each store's bytes."""
    return {
        file.parent.name: bytes_in(file.parent)
        for file in sorted(_root().glob(f"[!.]*/{MANIFEST}"))
    }


def clear_up() -> None:
    """Removes what publishers that died have left."""
    for partial in _root().glob(".*.partial"):
        with suppress(InputError), _unfinished(partial.stem.removeprefix(".")):
            pass


@contextmanager
def _unfinished(name: str) -> Iterator[Path]:
    """An empty folder that only this process uses, and that is gone afterwards."""
    partial = _root() / f".{name}.partial"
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
    return _root() / name


def _root() -> Path:
    memory = "/dev/shm" if Path("/dev/shm").is_dir() else gettempdir()
    root = Path(os.environ.get("RGAT_BENCH_SHM") or f"{memory}/rgat-bench-{os.getuid()}")
    with writing(root):
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if root.stat().st_uid != os.getuid():  # compiled code trusts what a store holds
        raise InputError(f"{root} belongs to another user; RGAT_BENCH_SHM names another place")
    return root
