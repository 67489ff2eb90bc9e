"""Any reader's graph goes through prepared and shared stores, and any model runs on it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch_geometric.data import Data

from rgat_bench import InputError, Workload, doctor, prepare, store, train
from rgat_bench.datasets import opening
from rgat_bench.datasets.pyg import PygDataset
from rgat_bench.datasets.registry import DataSettings
from rgat_bench.graph.prepared_dataset import Preparation
from rgat_bench.graph.stores.shared import SharedDataset
from rgat_bench.models.checkpoint import load_checkpoint
from rgat_bench.sampling.sampler import NeighbourSampler
from tests.readers import read_shop
from tests.support import assert_same_dataset, checked_backend, logits_of

SHOP = {"dataset": "shop", "dataset_path": Path()}


@pytest.fixture(autouse=True)
def registered(monkeypatch, tmp_path):
    Path("seed").write_text("0")
    monkeypatch.setitem(opening.READERS, "shop", "tests.readers:read_shop")
    monkeypatch.setattr(opening, "DATASET_NAMES", ("shop",))
    monkeypatch.setenv("RGAT_BENCH_SHM", str(tmp_path / "shm"))


def opened(self_loops, **options):
    return opening.open_dataset(DataSettings.of(SHOP | options), self_loops=self_loops)


def edges_of(edge_index):
    return sorted(map(tuple, np.asarray(edge_index).T.tolist()))


@pytest.mark.parametrize("self_loops", [False, True])
def test_edges_are_as_given_but_for_the_self_loops_that_a_model_asks_for(self_loops):
    given, graph = read_shop(Path(), "shop"), opened(self_loops).graph
    assert list(map(tuple, graph.adjacency)) == given.edge_types
    for relation, adjacency in graph.adjacency.items():
        expected = edges_of(given[tuple(relation)].edge_index)
        if self_loops and relation.source == relation.target:
            expected = sorted(
                [(u, v) for u, v in expected if u != v] + [(n, n) for n in range(120)]
            )
        assert edges_of(adjacency.edge_index()) == expected


def test_it_is_prepared_once_shared_whole_and_prepared_again_when_it_changes():
    def written():
        return {file: file.stat().st_mtime_ns for file in folder.rglob("*.npy")}

    folder = prepare(**SHOP, feature_dtype="int8")
    before, dataset = written(), opened(True, feature_dtype="int8")
    assert dataset.schema.widths == {"user": 5, "item": 70, "shop/stall": 1}
    assert_allclose(dataset.features["item"].decoded(), read_shop(Path(), "")["item"].x, atol=0.03)
    store(action="publish", name="shop", **SHOP, feature_dtype="int8")
    assert_same_dataset(SharedDataset("shop"), dataset)
    assert written() == before
    assert {c.name: c.passed for c in doctor(**SHOP, feature_dtype="int8")}["prepared store"]

    Path("seed").write_text("1")
    changed = opened(True, feature_dtype="int8").features["item"].decoded()
    assert_allclose(changed, read_shop(Path(), "")["item"].x, atol=0.03)


@pytest.mark.parametrize("model_name", ["rgat", "sage"])
def test_a_model_trained_on_it_is_served_by_fused(model_name):
    sizes = {"hidden": 16, "fanouts": "9,9", "epochs": 30, "learning_rate": 0.02, "device": "cpu"}
    trained = train(**SHOP, **sizes, model_name=model_name, output="m.pt")
    dataset = opened(model_name == "rgat")
    model = load_checkpoint(Path("m.pt")).model_for(dataset.schema, dataset.task.class_count)
    sampler = NeighbourSampler(dataset.graph, "user", (9, 9))
    fused = checked_backend(
        "fused", Workload(sampler=sampler, features=dataset.features, model=model)
    )
    answers = logits_of(fused, dataset.task.query_nodes).argmax(1)
    assert (
        (answers == dataset.task.labels_of(dataset.task.query_nodes)).mean() == trained.test > 0.8
    )


def test_a_missing_file_is_named():
    Path("seed").unlink()
    with pytest.raises(InputError, match="cannot read seed: No such file"):
        opened(False)


def test_a_graph_of_one_type_may_be_plain_data():
    nodes = torch.arange(4)
    data = Data(edge_index=torch.tensor([[0, 1, 3], [1, 2, 0]]), num_nodes=4, num_classes=5)
    data.y, data.test_idx = nodes.numpy() % 2, nodes[2:]
    dataset = PygDataset(data, Path(), "plain", Preparation(self_loops=False))
    assert (dataset.task.class_count, dataset.task.query_nodes.tolist()) == (5, [2, 3])
    (adjacency,) = dataset.graph.adjacency.values()
    assert edges_of(adjacency.edge_index()) == edges_of(data.edge_index)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda data: data["item", "to", "user"].edge_index[1].add_(1),
            "user 120, outside 0 to 119",
        ),
        (lambda data: data["item", "to", "user"].edge_index.t_(), r"shape \(2, edges\)"),
        (lambda data: data["user"].update({"test_idx": torch.rand(5)}), "list of node ids"),
        (lambda data: data["user"].pop("y"), "labels on 0 of its node types"),
        (lambda data: data["user"].y.sub_(1), "scoring needs labels"),
        (lambda data: data["user"].test_mask.zero_(), "its test split is empty"),
        (lambda data: data.__delitem__("shop/stall"), "`x` or `num_nodes` for the type shop"),
    ],
)
def test_a_faulty_graph_is_refused_with_the_cause(spoil, message):
    def open_and_score():
        dataset = PygDataset(data, Path(), "shop", Preparation())
        dataset.verify()
        dataset.task.require_labels(dataset.task.query_nodes, "scoring")

    spoil(data := read_shop(Path(), "shop"))
    with pytest.raises(InputError, match=message):
        open_and_score()
