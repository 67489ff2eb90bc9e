"""Modules and checkpoints as training scripts really leave them."""

import argparse
import copy
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch_geometric
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric import nn as pyg
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn.conv import rgcn_conv
from torch_geometric.transforms import ToUndirected

import rgat_bench
from rgat_bench import InputError, Predictor
from tests.users import Around, assert_gives, own_output, plain_graph, random_edges, sage


def assert_own_answer(module, data=None, **options):
    data = plain_graph() if data is None else data
    expected = own_output(module, data.x, data.edge_index)
    return assert_gives(expected, dataset=data, model=module, **options)


@pytest.mark.parametrize("norm", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_a_parametrized_layer(norm):
    module = Around(sage(), after=norm(nn.Linear(5, 5)))
    assert assert_own_answer(module).backend == "fused"
    assert rgat_bench.verify(dataset=plain_graph(), model=module, device="cpu").passed


class Frozen(Around):
    def train(self, mode=True):
        super().train(mode)
        self.after.scale = 1 if mode else 3

    def to(self, device):
        super().to(device)


class Scaled(nn.Module):
    scale = 1

    def forward(self, x):
        return self.scale * x


class WithALoop(Around):
    def train(self, data, epochs):
        raise AssertionError("this would train the model")


def test_train_and_to_may_be_overridden():
    data, module = plain_graph(), Frozen(sage(dropout=0.5), after=Scaled())
    untouched = copy.deepcopy(module)
    assert_gives(own_output(module, data.x, data.edge_index), dataset=data, model=untouched)
    module = WithALoop(sage(dropout=0.5))
    expected = own_output(copy.deepcopy(module.network), data.x, data.edge_index)
    assert_gives(expected, dataset=data, model=module)


class FlagByAnotherName(Scaled):
    def train(self, flag):
        self.scale = 1 if flag else 3
        return super().train(flag)


class WithBothLoops(WithALoop):
    def eval(self, data):
        raise AssertionError("this would score the model")


def test_an_override_is_honoured_beside_loops_of_the_same_names():
    data, module = plain_graph(), WithBothLoops(sage(dropout=0.5), after=FlagByAnotherName())
    expected = 3 * own_output(copy.deepcopy(module.network), data.x, data.edge_index)
    assert_gives(expected, dataset=data, model=module)


def with_a_parallel_head():
    return Around(sage(), after=nn.DataParallel(nn.Linear(5, 3)))


def test_a_layer_under_data_parallel_keeps_the_names_of_its_weights(monkeypatch):
    data, module = plain_graph(), with_a_parallel_head()
    torch.save(module.state_dict(), "state.pt")
    monkeypatch.setitem(sys.modules, "parallel", SimpleNamespace(make=with_a_parallel_head))
    options = {"dataset": data, "model_name": "parallel:make", "model_path": "state.pt"}
    assert assert_gives(own_output(module, data.x, data.edge_index), **options).backend == "fused"


class Casting(Around):
    def forward(self, x, edge_index):
        return super().forward(x.to(torch.bfloat16), edge_index).float()


def test_a_module_in_half_precision_may_cast_its_input():
    assert_own_answer(Casting(sage()).bfloat16(), share=0.02)


@pytest.mark.parametrize("name", ["side effect", "side-effect"])
def test_a_layer_for_a_type_with_a_space_or_a_dash(name):
    data = HeteroData()
    data[name].x, data["drug"].x = torch.randn(50, 12), torch.randn(70, 12)
    data["drug", "causes", name].edge_index = random_edges(70, 50, 200)
    data = ToUndirected()(data)
    layers = Around(pyg.SAGEConv(12, 5), after=nn.Linear(5, 3))
    with pytest.warns(UserWarning, match="invalid characters|whitespace|letters"):
        module = pyg.to_hetero(layers, data.metadata())
    expected = module(data.x_dict, data.edge_index_dict)[name].detach()
    assert_gives(expected, dataset=data, model=module, node_type=name, layer="after")


class Pair(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = pyg.SAGEConv(12, width), pyg.SAGEConv(width, 5)

    def forward(self, x, edge_index):
        hidden = self.first(x, edge_index)
        return hidden, self.second(hidden, edge_index)


@pytest.mark.parametrize(("width", "has_labels"), [(5, True), (16, False)])
def test_a_tuple_whose_items_could_each_be_the_output_is_refused(width, has_labels):
    data, module = plain_graph(), Pair(width)
    data.y = data.y if has_labels else None
    with pytest.raises(InputError, match=r"item 0, .* and item 1, .*`model_output`"):
        Predictor(dataset=data, model=module, device="cpu")
    expected = own_output(module, data.x, data.edge_index)[1]
    assert_gives(expected, dataset=data, model=module, model_output=1)


def test_the_labels_may_settle_a_tuple():
    data, module = plain_graph(), Pair(16)
    data.y[~data.test_mask] = 9  # unknown
    assert_gives(own_output(module, data.x, data.edge_index)[1], dataset=data, model=module)


class AttributeDict(dict):
    __module__ = "lightning.fabric.utilities.data"


def as_lightning_saves(state):
    notes = AttributeDict(args=argparse.Namespace(lr=np.float64(0.1), folder=Path("data")))
    notes |= {"activation": nn.ReLU, "sizes": np.arange(3), "best": np.float32(0.9)}
    callbacks = {"Timer": timedelta(3), "seen": defaultdict(list, a=[1]), "epochs": range(3)}
    weights = {f"gnn.{key}": value for key, value in state.items()} | {"loss.weight": torch.ones(5)}
    return {"state_dict": weights, "hyper_parameters": notes, "callbacks": callbacks}


@pytest.mark.parametrize(
    "checkpoint_of",
    [
        lambda state: {f"module.{key}": value for key, value in state.items()},
        lambda state: {"model": {f"_orig_mod.module.{k}": v for k, v in state.items()}, "epoch": 3},
        as_lightning_saves,
    ],
    ids=["DataParallel", "compiled", "Lightning"],
)
def test_weights_load_from_under_a_prefix_and_beside_notes(checkpoint_of, monkeypatch):
    def make():
        return Around(pyg.GATConv((-1, -1), 5, edge_dim=-1), after=nn.BatchNorm1d(5))

    data, module = plain_graph(), make()
    expected = own_output(module, data.x, data.edge_index)  # the layer for edges stays lazy
    with monkeypatch.context() as patch:
        for name in ("lightning", AttributeDict.__module__):
            patch.setitem(sys.modules, name, ModuleType(name))
        sys.modules[AttributeDict.__module__].AttributeDict = AttributeDict
        torch.save(checkpoint_of(module.state_dict()), "state.pt")
    assert_gives(expected, dataset=data, model=make(), model_path="state.pt")


def test_weights_under_two_prefixes_are_refused():
    state = sage().state_dict()
    torch.save({f"{p}.{k}": v for p in ("net", "ema") for k, v in state.items()}, "state.pt")
    with pytest.raises(InputError, match=r"under each of net\., ema\."):
        Predictor(dataset=plain_graph(), model=sage(), model_path="state.pt")


def test_r_gats_weights_load_from_under_a_prefix_and_beside_notes(golden):
    state = torch.load(golden.options["model_path"], weights_only=True)["model_state_dict"]
    weights = {f"module.{key}": value for key, value in state.items()}
    torch.save({"state_dict": weights, "args": argparse.Namespace(lr=np.float32(1))}, "RGAT.pt")
    with Predictor(**golden.options | {"model_path": "RGAT.pt"}, device="cpu") as predictor:
        found = predictor.predict(golden.dataset.task.query_nodes)
    np.testing.assert_allclose(found, golden.logits, atol=1e-4)


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
def test_batch_norm_on_columns_far_from_zero_is_taken_over(dtype):
    data, norm = plain_graph(nodes=2000, width=5), nn.BatchNorm1d(5)
    data.x = data.x * torch.tensor([10, 4e-3, 4e-3, 1e-3, 1]) + torch.tensor(
        [2000, 48.8, -74, 122, 0]
    )
    data.y, norm.running_mean, norm.running_var, norm.eps = (
        None,
        data.x.mean(0),
        data.x.var(0),
        1e-9,
    )
    module = Around(sage(5), norm)
    expected = own_output(copy.deepcopy(module).double(), data.x.double(), data.edge_index)
    share = 1e-4 if dtype == "fp32" else 0.1
    assert assert_gives(expected, share, dataset=data, model=module, dtype=dtype).backend == "fused"


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.SAGEConv(8, 3),
        lambda: pyg.SAGEConv(8, 200),
        lambda: pyg.GATConv(8, 3, heads=2),
        lambda: pyg.GCNConv(8, 3),
    ],
    ids=["projected first", "summed first", "attention", "normalised"],
)
def test_a_hubs_sum_does_not_drift(make):
    count = 400_000
    x = (torch.rand(1000, 8) > 0.5).float()
    hub = torch.stack([1 + torch.arange(count) % 2, torch.zeros(count, dtype=torch.long)])
    data, module = Data(x, hub), make()
    expected = own_output(copy.deepcopy(module).double(), x.double(), hub)
    assert assert_gives(expected, 2e-5, dataset=data, model=module).backend == "fused"


def test_attention_gives_an_ignored_neighbour_no_weight():
    data, module, edge = plain_graph(), pyg.GATConv(12, 3), torch.tensor([[150], [5]])
    with Predictor(dataset=data, model=module, device="cpu") as predictor:
        for value in (1e30, -1e30):  # one of them gets all of the attention, and the other none
            row = value * torch.eye(12)[:1]
            grown = torch.cat([data.x, row]), torch.cat([data.edge_index, edge], 1)
            found = predictor.predict([5], new_nodes=row, new_edges=edge)
            torch.testing.assert_close(found, own_output(module, *grown)[5:6], rtol=1e-4, atol=1e-5)


class Relational(nn.Module):
    def __init__(self, renumbers):
        super().__init__()
        self.conv, self.renumbers = pyg.RGCNConv(12, 5, 3), renumbers

    def forward(self, x, edge_index, edge_type):
        return self.conv(x, edge_index, 2 - edge_type if self.renumbers else edge_type)


@pytest.mark.parametrize(
    ("edges", "renumbers", "outcome"),
    [
        (100_000, False, ("fused", "subgraph")),
        (300_000, False, ("pyg", "subgraph")),
        (300_000, True, ("pyg", "whole graph")),
    ],
)
def test_rgcn_takes_the_mean_that_pyg_takes_on_the_whole_graph(
    monkeypatch, edges, renumbers, outcome
):
    """pyg-lib is not on PyPI, so its one function is written out here."""

    def segment_matmul(rows, ends, weights):
        return torch.cat(
            [a @ b for a, b in zip(rows.tensor_split(ends[1:-1]), weights, strict=True)]
        )

    stand_in = SimpleNamespace(ops=SimpleNamespace(segment_matmul=segment_matmul))
    monkeypatch.setattr(rgcn_conv, "pyg_lib", stand_in)
    monkeypatch.setattr(torch_geometric.typing, "WITH_SEGMM", True)
    data, module = (
        Data(torch.randn(20_000, 12), random_edges(20_000, 20_000, edges)),
        Relational(renumbers),
    )
    data.edge_type = torch.arange(edges) % 3
    expected = own_output(module, data.x, data.edge_index, data.edge_type)
    predictor = assert_gives(expected, dataset=data, model=module)
    assert (predictor.backend, predictor.plan) == outcome


class LargestTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_cpu and result.layout == torch.strided:
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return result


def test_the_checks_at_opening_are_bounded_in_bytes():
    data = Data(torch.randn(30_000, 12), random_edges(30_000, 30_000, 60_000))
    module = Around(sage(), after=nn.Linear(5, 2000))  # every node's outputs take 240 MB
    with LargestTensor() as largest:
        Predictor(dataset=data, model=module, device="cpu").close()
    assert 10**5 < largest.bytes < 4 * 10**7


def test_opening_in_two_threads_leaves_torchs_generator_alone():
    data, given = (
        plain_graph(),
        [{"model": sage()}, {"model": "tests.users:sage", "random_weights": True}],
    )
    state = torch.manual_seed(123).get_state()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda o: Predictor(dataset=data, device="cpu", **o).close(), 3 * given))
    assert torch.equal(torch.get_rng_state(), state)


def test_opening_a_trained_module_does_not_rewind_the_generator():
    """Another thread may be drawing meanwhile, as this module's hook stands in for."""
    data, module, draws = plain_graph(), sage(), []
    module.register_forward_pre_hook(lambda *_: draws.append(torch.randint(2**62, [1]).numpy()[0]))
    Predictor(dataset=data, model=module, device="cpu").close()
    assert int(torch.randint(2**62, [1])) not in draws


def test_counts_as_labels_do_not_make_an_embedding_of_their_range_the_output():
    data = plain_graph()
    data.y = torch.arange(150.0) % 5
    module = Pair(5)
    module.second = pyg.SAGEConv(5, 1)
    with pytest.raises(InputError, match="each could be its output"):
        Predictor(dataset=data, model=module, device="cpu")
