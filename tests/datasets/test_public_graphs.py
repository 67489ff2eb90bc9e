import json
import os
import pickle
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_matrix
from torch_geometric.io import read_planetoid_data

from rgat_bench import InputError
from rgat_bench.datasets.opening import open_dataset
from rgat_bench.datasets.registry import DataSettings
from rgat_bench.graph.topology import Relation


def opened(name, path):
    return open_dataset(DataSettings.of({"dataset": name, "dataset_path": path}))


def edge_set(dataset, relation):
    offsets, sources = dataset.graph.adjacency[relation]
    targets = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    return set(zip(sources.tolist(), targets.tolist(), strict=True))


def assert_as_pyg_reads_it(name, folder):
    ours, theirs = opened(name, folder), read_planetoid_data(str(folder), name)
    assert np.array_equal(ours.features["paper"].rows, theirs.x)
    assert np.array_equal(ours.task.labels, theirs.y)
    assert ours.task.train_nodes.tolist() == theirs.train_mask.nonzero().ravel().tolist()
    assert ours.task.validation_nodes.tolist() == theirs.val_mask.nonzero().ravel().tolist()
    assert ours.task.query_nodes.tolist() == theirs.test_mask.nonzero().ravel().tolist()
    loops = {(paper, paper) for paper in range(theirs.num_nodes)}
    edges = set(map(tuple, theirs.edge_index.T.tolist()))
    assert edge_set(ours, Relation("paper", "cites", "paper")) == edges | loops


def write_planetoid(name, test_ids):
    rng, known = np.random.default_rng(0), 520
    x = csr_matrix((rng.random((known + len(test_ids), 6)) < 0.5).astype(np.float32))
    y = np.eye(3, dtype=np.int32)[rng.integers(3, size=x.shape[0])]
    count = max(test_ids) + 1
    graph = defaultdict(list, {u: [(u + 1) % count, (u - 1) % count] for u in range(count)})
    parts = {"x": x[:9], "y": y[:9], "allx": x[:known], "ally": y[:known], "graph": graph}
    for part, value in (parts | {"tx": x[known:], "ty": y[known:]}).items():
        Path(f"ind.{name}.{part}").write_bytes(pickle.dumps(value))
    Path(f"ind.{name}.test.index").write_text("".join(f"{n}\n" for n in test_ids))


def test_cora_is_as_pyg_reads_it(shared):
    assert_as_pyg_reads_it("cora", shared / "data/planetoid/Cora/raw")


@pytest.mark.parametrize(
    ("name", "ids"), [("pubmed", [522, 520, 521]), ("citeseer", [524, 520, 521])]
)
def test_planetoid_files_are_as_pyg_reads_them(name, ids):
    write_planetoid(name, ids)
    assert_as_pyg_reads_it(name, Path())


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_a_planetoid_file_cannot_run_code():
    write_planetoid("cora", [520])
    Path("ind.cora.graph").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(InputError, match=r"ind\.cora\.graph.*mkdir"):
        opened("cora", Path())
    assert not Path("executed").exists()


@pytest.mark.slow
def test_acm_has_its_published_sizes(shared):
    acm = opened("acm", shared / "data/acm")
    assert acm.graph.node_counts == {"paper": 3025, "author": 5959, "subject": 56, "term": 1902}
    assert (acm.schema.widths["paper"], acm.task.class_count, len(acm.task.query_nodes)) == (
        1902,
        3,
        2118,
    )
    assert len({*acm.task.train_nodes, *acm.task.validation_nodes} - {*acm.task.query_nodes}) == 907


@pytest.mark.parametrize("form", ["folder", "zip", "saved on Windows"])
def test_an_hgb_graph_is_numbered_within_each_type(form):
    info = {
        "node.dat": {"node type": {"0": "paper", "1": "term"}},
        "link.dat": {"link type": {"0": {"start": 1, "end": 0, "meaning": "term-paper"}}},
        "label.dat": {"node type": {"0": {"0": "x", "1": "y"}}},
    }
    files = {
        "info.dat": json.dumps(info),
        "node.dat": "".join(f"{n}\tp\t0\t{n},1,2\n" for n in range(6)) + "6\tt\t1\n7\tu\t1\n",
        "link.dat": "7\t0\t0\t1.0\n6\t2\t0\t1.0\n",
        "label.dat": "".join(f"{n}\tp\t0\t0\n" for n in range(5)),
        "label.dat.test": "5\tp\t0\t1\n",
    }
    Path("ACM").mkdir()
    for name, text in files.items():
        windows = {"encoding": "utf-8-sig", "newline": "\r\n"} if "Windows" in form else {}
        Path("ACM", name).write_text(text, **windows)
    dataset = opened("acm", shutil.make_archive("x", "zip", ".", "ACM") if form == "zip" else ".")
    assert edge_set(dataset, Relation("term", "term-paper", "paper")) == {(1, 0), (0, 2)}
    assert dataset.features["term"].rows.tolist() == [[1, 0, 0], [0, 1, 0]]
    assert dataset.features["paper"].rows[5].tolist() == [5, 1, 2]
    assert dataset.task.labels_of(dataset.task.query_nodes).tolist() == [1]
