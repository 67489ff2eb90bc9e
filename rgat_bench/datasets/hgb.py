"""Node classification graphs of the Heterogeneous Graph Benchmark, such as ACM."""

import json
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from rgat_bench.errors import InputError, reading
from rgat_bench.files.arrays import check_range, find_folder
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.topology import Graph, Relation, compress, compress_with_self_loops

_VALIDATION_SHARE = 0.2

_Folder = Path | zipfile.Path


class HGB(Dataset):
    """Serves the test nodes. `path` is the archive, the unpacked folder or a folder with either.

    HGB has no validation split, so a fixed fifth of its training nodes is held out.
    """

    def __init__(self, path: Path, name: str) -> None:
        folder = _locate(path, name)
        with reading(folder / "info.dat", "HGB's description of a graph"):
            info = json.loads((folder / "info.dat").read_text(encoding="utf-8-sig"))
            type_names = info["node.dat"]["node type"]
            relations = {
                kind: Relation(
                    type_names[str(link["start"])], link["meaning"], type_names[str(link["end"])]
                )
                for kind, link in info["link.dat"]["link type"].items()
            }
            ((labelled_type, class_names),) = info["label.dat"]["node type"].items()
        self.seed_type = type_names[labelled_type]
        self.class_count = len(class_names)

        self._first_id: dict[str, int] = {}
        self.features = self._read_nodes(folder / "node.dat", type_names)
        self.graph = self._read_links(folder / "link.dat", relations)
        self.labels = np.zeros(len(self.features[self.seed_type]), np.int64)
        self.query_nodes = self._read_labels(folder / "label.dat.test")
        labelled = np.random.RandomState(0).permutation(self._read_labels(folder / "label.dat"))
        held_out = int(_VALIDATION_SHARE * len(labelled))
        self.validation_nodes, self.train_nodes = labelled[:held_out], labelled[held_out:]

    def _read_nodes(self, file: _Folder, type_names: dict[str, str]) -> dict[str, FeatureTable]:
        rows: dict[str, list[np.ndarray]] = defaultdict(list)
        with _records(file) as records:
            for node, _, kind, *values in records:
                node_type = type_names[kind]
                first = self._first_id.setdefault(node_type, int(node))
                if int(node) != first + len(rows[node_type]):
                    raise ValueError(f"node {node} is out of order")
                numbers = values[0].split(",") if values else []
                rows[node_type].append(np.array(numbers, np.float32))
            matrices = {node_type: np.stack(rows[node_type]) for node_type in type_names.values()}
        # R-GAT has one width for all types. A type without features is given one-hot rows.
        width = max(matrix.shape[1] or len(matrix) for matrix in matrices.values())
        return {
            node_type: FeatureTable.over(
                np.pad(matrix, ((0, 0), (0, width - matrix.shape[1])))
                if matrix.size
                else np.eye(len(matrix), width, dtype=np.float32)
            )
            for node_type, matrix in matrices.items()
        }

    def _read_links(self, file: _Folder, relations: dict[str, Relation]) -> Graph:
        pairs: dict[Relation, list[tuple[int, int]]] = {r: [] for r in relations.values()}
        with _records(file) as records:
            for source, target, kind, *_ in records:
                pairs[relations[kind]].append((int(source), int(target)))
        counts = {node_type: len(table) for node_type, table in self.features.items()}
        adjacency = {}
        for relation, listed in pairs.items():
            sources, targets = np.array(listed, np.int64).reshape(-1, 2).T
            edges = (
                self._within_type(sources, relation.source, file),
                self._within_type(targets, relation.target, file),
            )
            # As in IGBH, a self-loop is the only way for a node's own features to reach it.
            if relation.source == relation.target:
                adjacency[relation] = compress_with_self_loops(edges, counts[relation.target])
            else:
                adjacency[relation] = compress([edges], counts[relation.target])
        return Graph(counts, adjacency)

    def _read_labels(self, file: _Folder) -> np.ndarray:
        with _records(file) as records:
            ids, labels = np.array([(int(node), int(label)) for node, _, _, label in records]).T
        check_range(labels, self.class_count, file, "label")
        nodes = self._within_type(ids, self.seed_type, file)
        self.labels[nodes] = labels
        return nodes

    def _within_type(self, ids: np.ndarray, node_type: str, file: _Folder) -> np.ndarray:
        nodes = ids - self._first_id[node_type]
        check_range(nodes, len(self.features[node_type]), file, f"{node_type} number")
        return nodes


def _locate(path: Path, name: str) -> _Folder:
    archive = path if path.is_file() else path / f"{name}.zip"
    if not archive.exists():
        return find_folder(path, [name, "."], "node.dat")
    with reading(archive, "a zip archive"):
        folder = zipfile.Path(archive, f"{name}/")
    if not (folder / "node.dat").exists():
        raise InputError(f"{archive} does not hold {name}/node.dat")
    return folder


@contextmanager
def _records(file: _Folder) -> Iterator[Iterator[list[str]]]:
    with reading(file, "one of HGB's tables"), file.open("r", encoding="utf-8-sig") as lines:
        yield (line.rstrip().split("\t") for line in lines if line.strip())
