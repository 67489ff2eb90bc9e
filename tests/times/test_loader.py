"""Answers equal those of the module on the batches of `NeighborLoader(time_attr=...)`."""

import os
import subprocess
from itertools import product

import pytest
import torch

from rgat_bench import Predictor
from tests.times import loader
from tests.times.graphs import NODES, AsRelBenchWrites, assert_close, case

PYTHON = os.environ.get("PYG_LIB_PYTHON")
pytestmark = [
    pytest.mark.skipif(not PYTHON, reason="needs pyg-lib's environment: make test-pyg-lib"),
    pytest.mark.usefixtures("checked_kernels"),
]

SEEDS = 48
GRAPHS = [*product(["sage", "gat", "typed"], ["nodes", "edges"]), ("relbench", "nodes")]
CASES = [(*graph, kept) for graph in GRAPHS for kept in ("last", "every edge")]


def question(name, on, kept):
    """The times are distinct, since PyG promises no order among equal ones."""
    has_types = name in ("typed", "relbench")
    data, module = case("typed" if has_types else name, on, is_distinct=True)
    if name == "relbench":
        module = AsRelBenchWrites(data).eval()
    ids = torch.randint(NODES, (SEEDS // 2,)).repeat(2)
    latest = max(int(store.when.max()) for store in data.stores if "when" in store)
    at = torch.randint(-1, latest + 1, (SEEDS,))
    # Edges without times are drawn at random, so the second hop keeps all of those.
    fanouts = {"last": [2, 12] if has_types else [3, 2], "every edge": [-1, -1]}[kept]
    options = {
        "num_neighbors": fanouts,
        "input_nodes": ("user", ids) if has_types else ids,
        "input_time": at,
        "time_attr": "when",
        "temporal_strategy": "last" if kept == "last" else "uniform",
    }
    return data, module, ids, options


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    """One process makes them all, because importing PyG takes seconds."""
    folder = tmp_path_factory.mktemp("loader")
    cases = {}
    for key in CASES:
        data, _, _, options = question(*key)
        cases[key] = data.contiguous().to_dict(), options  # as pyg-lib demands
    torch.save(cases, folder / "cases.pt")
    subprocess.run([PYTHON, loader.__file__, "cases.pt", "batches.pt"], cwd=folder, check=True)
    return torch.load(folder / "batches.pt")


@torch.no_grad()
def on_batch(name, module, batch):
    if name == "relbench":
        return module(batch, "user")
    if name == "typed":
        return module(batch.x_dict, batch.edge_index_dict)["user"][:SEEDS]
    return module(batch.x, batch.edge_index)[:SEEDS]


@pytest.mark.parametrize(("name", "on", "kept"), CASES)
def test_the_answer_is_the_modules_own_on_the_loaders_batch(batches, name, on, kept):
    data, module, ids, options = question(name, on, kept)
    expected = on_batch(name, module, loader.graph_of(batches[name, on, kept]))
    mine = {"dataset": data, "model": module, "time_attribute": "when", "device": "cpu"}
    if kept == "last":
        mine |= {"fanouts": options["num_neighbors"], "temporal_strategy": "last"}
    for backend in ["pyg"] if name == "relbench" else ["fused", "pyg"]:
        with Predictor(**mine, backend=backend) as predictor:
            assert_close(predictor.predict(ids, time=options["input_time"]), expected)
