"""A user's module is either exact on `fused` or runs as it is on `pyg`."""

import copy
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.utils import to_undirected

from rgat_bench import InputError, Predictor
from rgat_bench.backends.fused.backend import ON_GPU
from tests import users
from tests.users import as_if_trained, plain_graph, typed_graph, whole_graph_output

IDS = [5, 0, 3, 3, 117, 0, *range(20, 100)]  # nodes 0 and 3 have self-loops


def served(module, data, **options):
    with Predictor(dataset=data, model=module, **{"device": "cpu"} | options) as predictor:
        return predictor.backend, predictor.predict(IDS)


def assert_exact(module, data, expected_backend, **options):
    chosen, logits = served(module, data, **options)
    assert chosen == expected_backend
    expected = whole_graph_output(module, data)[IDS]
    assert_close(logits, expected, rtol=0, atol=1e-4 * max(1, float(expected.abs().max())))


class Written(nn.Module):
    """Has two convolutions, and whatever forward pass a test writes."""

    def __init__(self, forward, second=None):
        super().__init__()
        self.first, self.second = pyg.SAGEConv(12, 12), second or pyg.SAGEConv(12, 12)
        self.written, self.gain = forward, nn.Parameter(torch.rand(12))

    def forward(self, x, edge_index):
        return self.written(self, x, edge_index)


def between(function):
    return Written(lambda m, x, e: m.second(function(m.first(x, e)), e))


@pytest.mark.parametrize("examples", [3, pytest.param(25, marks=pytest.mark.slow)])
def test_any_module_of_the_known_layers_is_exact_on_fused(examples):
    @settings(max_examples=examples)
    @given(users.modules())
    def check(case):
        assert_exact(*case, "fused")

    check()


@pytest.mark.parametrize("examples", [2, pytest.param(12, marks=pytest.mark.slow)])
def test_any_module_with_another_layer_is_exact_on_pyg(examples):
    @settings(max_examples=examples)
    @given(users.modules(is_supported=False))
    def check(case):
        assert_exact(*case, "pyg")

    check()


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.GCN(12, 16, 3, 5, norm="batch_norm", jk="cat"),
        lambda: pyg.GAT(12, 16, 2, 5, heads=4, act="elu", dropout=0.5),
        lambda: pyg.GraphSAGE(12, 16, 2, project=True, jk="last"),
        lambda: pyg.Sequential(
            "x, e", [(pyg.GCNConv(12, 8), "x, e -> x"), nn.ReLU(True), pyg.MLP([8, 8, 3])]
        ),
        lambda: Written(lambda m, x, e: x @ m.first.lin_l.weight.t()),
        lambda: Written(lambda m, x, e: m.first(m.first(x, e).relu_(), e) * m.gain - x / 2),
        lambda: Written(lambda m, x, e: m.second(m.first(x, e).add_(x), e).softmax(-1)),
        lambda: between(lambda h: functional.normalize(functional.dropout(h, training=False))),
    ],
)
@pytest.mark.parametrize("backend", ["fused", "pyg"])
def test_modules_as_people_write_them(make, backend):
    data = plain_graph()
    assert_exact(as_if_trained(make(), data), data, backend, backend=backend)


def test_copying_one_of_pygs_sequentials_leaves_the_others_as_they_were():
    other = pyg.Sequential("x, e", [(torch.neg, "x -> x"), (torch.add, "x, e -> x")])
    data, module = plain_graph(), pyg.Sequential("x, e", [(pyg.SAGEConv(12, 5), "x, e -> x")])
    assert_exact(module.eval(), data, "fused")
    assert other(torch.tensor(1), torch.tensor(5)) == 4


def _changes_an_alias(module, x, edge_index):
    h = module.first(x, edge_index)
    h.view(-1, 12).relu_()
    return module.second(h, edge_index)


def _clamps_a_column(module, x, edge_index):
    x[:, 0].clamp_(max=10)
    return module.second(x, edge_index)


def _with_a_wrapped_part():
    module = between(torch.relu)
    module.second.lin_l = nn.Sequential(module.second.lin_l, nn.Tanh())
    return module


def _hooked():
    module = between(torch.relu)
    module.second.register_message_forward_hook(lambda layer, inputs, output: output.tanh())
    return module


class Doubling(pyg.SAGEConv):
    def message(self, x_j):
        return 2 * x_j


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (
            lambda: Written(lambda m, x, e: m.second(x, e), pyg.LEConv(12, 4)),
            "second (LEConv)",
        ),
        (lambda: Written(lambda m, x, e: m.second(x, e), Doubling(12, 4)), "second (Doubling)"),
        (lambda: pyg.GraphSAGE(12, 8, 2, aggr="min"), "convs.0 (SAGEConv) aggregates by min"),
        (lambda: pyg.GIN(12, 8, 2, act="mish"), "convs.0 (GINConv) has a part that calls mish"),
        (lambda: between(torch.sin), "Written.forward calls sin"),
        (lambda: between(lambda h: h / h.sigmoid()), "not a sum or a fixed scale"),
        (lambda: between(lambda h: h if h.isfinite().all() else -h), "calls bool"),
        (lambda: Written(_changes_an_alias), "changes rows in place"),
        (lambda: Written(_clamps_a_column), "changes rows in place"),
        (_hooked, "second (SAGEConv) has a hook"),
        (_with_a_wrapped_part, "has a lin_l that is not a plain linear layer"),
    ],
)
def test_the_layer_in_the_way_is_named(make, named, caplog):
    data = plain_graph()
    module = as_if_trained(make(), data)
    assert_exact(module, data, "pyg", fanouts=[-1, -1])
    assert named in caplog.text
    with pytest.raises(InputError, match="fused on cpu cannot run the model") as refusal:
        served(module, data, backend="fused", fanouts=[-1, -1])
    assert named in str(refusal.value)


def test_what_was_traced_is_checked_on_graphs_of_other_sizes():
    with pytest.raises(InputError, match="its output differs"):
        served(Written(lambda m, x, e: m.first(x, e) / len(x)), plain_graph(), backend="fused")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Written(
            lambda m, x, e: m.second(m.second(x, e).relu(), e), pyg.ChebConv(12, 12, 2)
        ),
        lambda: Written(lambda m, x, e: m.second(x, e), pyg.APPNP(10, 0.1, aggr="min")),
        lambda: torch.jit.script(users.sage()),
    ],
)
def test_other_stock_models_are_exact_on_a_sparse_undirected_graph(make):
    data = plain_graph(nodes=3000)
    data.edge_index = to_undirected(data.edge_index[:, :3000])
    assert_exact(make().eval(), data, "pyg")


def test_features_far_from_zero_keep_their_digits():
    data = plain_graph()
    data.x = 40.7 + 0.002 * data.x
    assert_exact(Written(lambda m, x, e: m.first((x - 40.7) / 0.002, e)), data, "fused")


def test_a_scripts_class_still_sees_its_own_globals():
    names = {"__name__": "__main__", "nn": nn, "SCALE": 1}
    exec("class Net(nn.Module):\n def forward(self, x, edge_index): return SCALE * x", names)
    with torch.inference_mode():
        assert served(module := names["Net"](), data := plain_graph())[0] == "fused"
    names["SCALE"] = 2
    assert torch.equal(whole_graph_output(module, data), 2 * data.x)


@pytest.mark.parametrize("sampling", ["shared", "disjoint"])
@pytest.mark.parametrize("kind", [pyg.GraphSAGE, pyg.GAT])
def test_on_sampled_edges_fused_agrees_with_the_module(kind, sampling):
    data = plain_graph()
    module, options = (
        as_if_trained(kind(12, 16, 2, 5), data),
        {"fanouts": [2, 2], "sampling": sampling},
    )
    fused, as_it_is = (served(module, data, backend=b, **options)[1] for b in ("fused", "pyg"))
    assert_close(fused, as_it_is, rtol=0, atol=1e-4)
    assert not torch.allclose(fused, whole_graph_output(module, data)[IDS], atol=1e-2)


@pytest.mark.parametrize(
    ("backend", "dtype", "bound"),
    [("fused", "bf16", 0.03), ("fused", "int8", 0.06), ("pyg", "bf16", 0.05)],
)
def test_narrow_number_formats_stay_close(backend, dtype, bound):
    data = plain_graph()
    module = as_if_trained(pyg.GAT(12, 64, 2, 5, heads=2, norm="batch_norm", act="elu"), data)
    logits = served(module, data, backend=backend, dtype=dtype)[1]
    expected = whole_graph_output(module, data)[IDS]
    assert 0 < (logits - expected).abs().max() < bound * expected.abs().max()


@pytest.mark.parametrize("backend", ["fused", "pyg"])
def test_the_module_and_the_graph_are_left_unchanged(backend):
    data = typed_graph()
    module = users.typed_sage(data).train()
    before, graph_before = copy.deepcopy(module.state_dict()), data.clone()
    random_state, threads = torch.get_rng_state(), torch.get_num_threads()
    logits = served(module, data, backend=backend, dtype="bf16", threads=1)[1]
    assert module.training
    assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert_close(data.to_dict(), graph_before.to_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.get_num_threads() == threads
    assert_close(logits, whole_graph_output(module.eval(), data)[IDS], rtol=0, atol=0.1)


def test_a_type_without_features_is_left_out_as_pyg_leaves_it_out():
    data = typed_graph()
    data["shop"].num_nodes = len(data["shop"].pop("x"))

    class Items(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pyg.HeteroConv({("item", "to", "user"): pyg.SAGEConv((21, 12), 5)})

        def forward(self, x, edge_index):
            assert list(x) == ["user", "item"]
            return self.conv(x, edge_index)

    assert_exact(Items(), data, "fused")
    with pytest.raises(InputError, match=r"type that is missing.*shop \(no features\)"):
        served(users.typed_sage(typed_graph()), data)


def _embedding():
    table = nn.Parameter(torch.randn(150, 12))
    return Written(lambda m, x, e: m.first(x + table[: len(x)], e))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: users.sage(7), {}, "takes 7 features, and is given 12"),
        (users.sage, {"fanouts": [5]}, "2 layers that pass messages, so `fanouts` needs 2 numbers"),
        (lambda: pyg.GIN(12, 8, 3), {"fanouts": [5, 5]}, "`fanouts` needs 3 numbers"),
        (lambda: Written(lambda m, x, e: x.mean(0)), {}, "must return a row for each node"),
        (lambda: Written(lambda m, x, e: (x.long(), None)), {}, "must return logits"),
        (lambda: nn.Bilinear(12, 12, 3), {}, r"forward was given \(x, edge_index\)"),
        (_embedding, {"fanouts": [2]}, "depends on how the nodes are numbered"),
        (lambda: users.sage().state_dict(), {}, "must be a torch.nn.Module, not OrderedDict"),
        (lambda: users.typed_sage(typed_graph()), {}, "the graph has one node type"),
    ],
)
def test_a_module_that_does_not_fit_is_refused_with_the_cause(make, options, message):
    with pytest.raises(InputError, match=message):
        served(make(), plain_graph(), **options)


def test_a_relation_that_heteroconv_would_skip_is_refused():
    data, layer = typed_graph(), users.Layer(pyg.SAGEConv, {}, nn.ReLU, nn.Identity, None)
    module = as_if_trained(users.ByRelation([layer], 6, "sum"), data)
    del data["item", "to", "user"]
    with pytest.raises(InputError, match=r"needs the relation \('item', 'to', 'user'\)"):
        served(module, data)


def _with_leftover_memory(module, value):
    """Chooses what the memory holds where PyG has not yet filled a lazy layer's bias."""
    for layer in module.modules():
        if nn.parameter.is_lazy(getattr(layer, "weight", None)) and layer.bias is not None:
            layer.bias.data.fill_(value)
    return module


@pytest.mark.parametrize("spare", [lambda: pyg.Linear(-1, 5), lambda: pyg.HeteroLinear(-1, 5, 2)])
def test_an_unused_lazy_layer_changes_neither_the_answers_nor_the_digest(spare):
    module, data, digests = between(torch.relu), plain_graph(), set()
    module.spare = spare()
    for value in (1.0, torch.nan):
        assert_exact(_with_leftover_memory(module, value), data, "fused")
        digests.add(users.workload_of(module, data).model.weights_digest)
    assert len(digests) == 1


def test_a_lazy_module_that_was_never_called_needs_random_weights_and_gets_them_from_the_seed():
    with pytest.raises(InputError, match=r"lin_l\.weight is lazy and has never been called"):
        served(users.sage(-1), plain_graph())
    first, second = (
        served(_with_leftover_memory(users.sage(-1), value), plain_graph(), random_weights=True)[1]
        for value in (1.0, torch.nan)
    )
    assert torch.equal(first, second)


def test_a_trained_bias_that_is_not_finite_is_refused():
    module = as_if_trained(users.sage(-1), data := plain_graph())
    module.convs[0].lin_l.bias.data[0] = torch.nan
    with pytest.raises(InputError, match=r"convs\.0\.lin_l\.bias is not finite"):
        served(module, data)


def _attention_module(**options):
    options = {"heads": 2, "concat": True, "add_self_loops": False} | options
    layer = users.Layer(pyg.GATConv, options, nn.ReLU, nn.Identity, None)
    return as_if_trained(users.ByRelation([layer, layer], 32, "sum"), typed_graph())


@pytest.mark.slow
@pytest.mark.parametrize("make", [_attention_module, lambda: users.typed_sage(typed_graph())])
def test_the_cuda_kernels_take_over_a_module_of_their_form(make):
    fused_cuda = pytest.importorskip("rgat_bench.backends.fused.cuda.backend")
    module, data = make(), typed_graph()
    workload = users.workload_of(module, data, fanouts=[3, 2], max_batchsize=8)
    assert ON_GPU.obstacle(workload.model, (3, 2)) is None
    device = "cuda" if torch.cuda.is_available() else "cpu"  # Triton's interpreter stands in
    backend = fused_cuda.FusedCudaBackend(replace(workload, device=device, gpu_memory=10**8))
    with Predictor(dataset=data, model=module, fanouts=[3, 2], backend="pyg") as predictor:
        expected = predictor.predict(IDS[:8])
    assert_close(backend.predict(np.array(IDS[:8])).cpu(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("make", "fanouts", "message"),
    [
        (
            lambda: _attention_module(add_self_loops=True),
            (3, 2),
            "does not read .*self_loops",
        ),
        (_attention_module, (-1, -1), "fan-outs of 1 to 256"),
    ],
)
def test_the_gpu_kernels_say_what_they_cannot_do(make, fanouts, message):
    model = users.workload_of(make(), typed_graph()).model
    assert re.search(message, ON_GPU.obstacle(model, fanouts))


@pytest.mark.gpu
def test_on_cuda_another_module_runs_as_it_is():
    data = typed_graph()
    assert_exact(users.typed_sage(data), data, "pyg", device="cuda")


@pytest.mark.dgl
def test_dgl_runs_a_module_of_plain_layers():
    data = typed_graph()
    assert_exact(users.typed_sage(data), data, "dgl", backend="dgl")
