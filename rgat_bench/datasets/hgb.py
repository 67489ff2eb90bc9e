"""Node classification graphs of the Heterogeneous Graph Benchmark, such as ACM."""

import json
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import HeteroData

from rgat_bench.errors import InputError, reading
from rgat_bench.files.arrays import check_range, find_folder

_VALIDATION_SHARE = 0.2

_Folder = Path | zipfile.Path


def read_hgb(path: Path, name: str) -> HeteroData:
    """`path` is the archive, the unpacked folder, or a folder that holds either.

    HGB has no validation split, so a fixed fifth of its training nodes is held out.
    """
    folder = _locate(path, name.upper())
    data = HeteroData()
    with reading(folder / "info.dat", "HGB's description of a graph"):
        info = json.loads((folder / "info.dat").read_text(encoding="utf-8-sig"))
        type_names = info["node.dat"]["node type"]
        relations = {
            kind: (type_names[str(link["start"])], link["meaning"], type_names[str(link["end"])])
            for kind, link in info["link.dat"]["link type"].items()
        }
        ((labelled_type, class_names),) = info["label.dat"]["node type"].items()
    features, first_ids = _read_nodes(folder / "node.dat", type_names)
    for node_type, rows in features.items():
        data[node_type].x = torch.from_numpy(rows)

    def within_type(ids: np.ndarray, node_type: str, file: str) -> torch.Tensor:
        """HGB numbers all nodes in one sequence, and PyG numbers each type from zero."""
        nodes = ids - first_ids[node_type]
        check_range(nodes, len(features[node_type]), folder / file, f"{node_type} number")
        return torch.from_numpy(nodes)

    for kind, pairs in _read_links(folder / "link.dat", relations).items():
        ends = zip(pairs.T, relations[kind][::2], strict=True)
        data[relations[kind]].edge_index = torch.stack([within_type(*e, "link.dat") for e in ends])

    seed_type = type_names[labelled_type]
    labelled = {}
    seeds = data[seed_type]
    seeds.y = torch.zeros(len(seeds.x), dtype=torch.long)
    seeds.num_classes = len(class_names)
    for file in ("label.dat.test", "label.dat"):
        with _records(folder / file) as records:
            ids, labels = np.array([(int(node), int(label)) for node, _, _, label in records]).T
        check_range(labels, len(class_names), folder / file, "label")
        labelled[file] = within_type(ids, seed_type, file)
        seeds.y[labelled[file]] = torch.from_numpy(labels)
    shuffled = torch.from_numpy(np.random.RandomState(0).permutation(labelled["label.dat"].numpy()))
    held_out = int(_VALIDATION_SHARE * len(shuffled))
    seeds.val_idx = shuffled[:held_out]
    seeds.train_idx = shuffled[held_out:]
    seeds.test_idx = labelled["label.dat.test"]
    return data


def _read_nodes(
    file: _Folder, type_names: dict[str, str]
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """Returns each type's features, and the id of its first node."""
    rows: dict[str, list[np.ndarray]] = defaultdict(list)
    first_ids: dict[str, int] = {}
    with _records(file) as records:
        for node, _, kind, *values in records:
            node_type = type_names[kind]
            if int(node) != first_ids.setdefault(node_type, int(node)) + len(rows[node_type]):
                raise ValueError(f"node {node} is out of order")
            rows[node_type].append(np.array(values[0].split(",") if values else [], np.float32))
        matrices = {node_type: np.stack(rows[node_type]) for node_type in type_names.values()}
    # A type without features gets one-hot rows. Saved checkpoints expect one width for all types.
    width = max(matrix.shape[1] or len(matrix) for matrix in matrices.values())
    features = {
        node_type: np.pad(matrix, ((0, 0), (0, width - matrix.shape[1])))
        if matrix.size
        else np.eye(len(matrix), width, dtype=np.float32)
        for node_type, matrix in matrices.items()
    }
    return features, first_ids


def _read_links(file: _Folder, kinds: Iterable[str]) -> dict[str, np.ndarray]:
    pairs: dict[str, list[tuple[int, int]]] = {kind: [] for kind in kinds}
    with _records(file) as records:
        for source, target, kind, *_ in records:
            pairs[kind].append((int(source), int(target)))
    return {kind: np.array(listed, np.int64).reshape(-1, 2) for kind, listed in pairs.items()}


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
