"""With every edge kept, any module gives its own forward pass, by the cheapest plan that does."""

import ctypes
import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.data import Data
from torch_geometric.utils import add_self_loops, degree, scatter, softmax

from rgat_bench import InputError, Predictor, store
from tests.plugins import Plain
from tests.users import (
    SUBGRAPH,
    WHOLE_GRAPH,
    Around,
    as_if_trained,
    assert_own_answer,
    awkward_graph,
    hashed_ids,
    plain_graph,
    sage,
    typed_graph,
    whole_graph_output,
    write_graphbolt,
)


class Written(pyg.MessagePassing):
    """Runs whatever a test writes, between two stock layers."""

    def __init__(self, function):
        super().__init__()
        self.first, self.function, self.last = pyg.SAGEConv(12, 8), function, pyg.SAGEConv(8, 5)
        self.table = nn.Parameter(torch.randn(300, 8))

    def forward(self, x, edge_index):
        return self.last(self.function(self, self.first(x, edge_index), edge_index), edge_index)


def _tutorials_gcn(module, h, edge_index):
    u, v = add_self_loops(edge_index, num_nodes=h.size(0))[0]
    weights = degree(v, h.size(0), dtype=h.dtype).pow(-0.5)
    weights[weights == math.inf] = 0
    return scatter((weights[u] * weights[v]).view(-1, 1) * h[u], v, 0, len(h))


def _attention(module, h, edge_index):
    (u, v), (count, width) = edge_index, h.shape
    assert h.tanh().shape[0] == count
    weights = softmax((h[u] * h[v]).sum(-1) / math.sqrt(width), v)
    return torch.zeros(count, width).index_add_(0, v, weights[:, None] * h[u])


def _on_some_rows(module, h, edge_index):
    out, is_large = h.new_zeros(len(h), 8), h[:, 0] > 50
    out[:, :4] = h[:, 4:]
    out[~is_large] += h[~is_large].sin()
    return out


def _doubles_the_first_rows(module, h, edge_index):
    h[:200, :] *= 2
    return h


def _marks_the_first_rows(module, h, edge_index):
    (marks := torch.zeros(len(h), 1))[:200] = 1
    return h + marks


def _keeps_its_first_degrees(module, h, edge_index):
    if not hasattr(module, "degrees"):
        module.degrees = degree(edge_index[1], len(h))[:, None]
    return h * module.degrees


def _only_looks_at_the_mean(module, h, edge_index):
    module.mean = h.mean()
    return h


def _guards_against_nothing(module, h, edge_index):
    assert h.size(0) > 0
    return h if edge_index.numel() == 0 or not len(h) else -h


def _in_inference_mode(module, h, edge_index):
    with torch.inference_mode():
        return scatter(h[edge_index[0]], edge_index[1], 0, len(h))


def _keeps_the_mean_degree(module, h, edge_index):
    return h / vars(module).setdefault("mean", degree(edge_index[1], h.size(0)).mean())


def _keeps_degrees_by_shape(module, h, edge_index):
    if getattr(module, "kept", h[:0]).shape[0] != h.shape[0]:
        module.kept = degree(edge_index[1], h.size(0))
    return h * module.kept[:, None]


def _by_an_extension(allocate):
    """Gives one node another's row through a pointer, as compiled code can."""

    def function(module, h, edge_index):
        out, size = allocate(h), h.stride(0) * h.itemsize
        with torch._C.DisableTorchFunction():
            ctypes.memmove(out.data_ptr() + size, h.data_ptr(), size)
        return out

    return function


class GivenTheSize(pyg.MessagePassing):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, h, edge_index):
        return self.propagate(edge_index, h=h)

    def message(self, h_j, index, size_i):
        return self.function(h_j, index, size_i)


LOCAL = {
    "guards": _guards_against_nothing,
    "inference mode": _in_inference_mode,
    "prototypes": lambda m, h, e: torch.cdist(h, m.table[:8]),
    "the tutorial's GCN": _tutorials_gcn,
    "attention": _attention,
    "masks": _on_some_rows,
    "an unused statistic": _only_looks_at_the_mean,
    "heads": lambda m, h, e: h.view(len(h), 2, -1).softmax(1).reshape(h.shape[0], -1),
    "one-hot": lambda m, h, e: h + functional.one_hot(h.argmax(1), 8),
    "an embedding of degrees": lambda m, h, e: h + m.table[degree(e[1], h.size(0)).long()],
    "einsum": lambda m, h, e: torch.einsum("ni,nj,j->ni", h, h, m.table[0]),
    "edges that features choose": lambda m, h, e: scatter(
        h[e[0, (kept := h[e[0], 0] > h[e[1], 0])]], e[1, kept], 0, len(h)
    ),
}
# torch 2.3 fails on a followed size in a slice, before the watch sees it.
SLICED = "Written.forward" if torch.__version__ < "2.4" else "by their places"
NOT_LOCAL = {
    "a branch on len": (lambda m, h, e: h if len(h) > 200 else -h, "reads the number"),
    "a branch on a float": (lambda m, h, e: h if 1 / h.size(0) < 0.005 else -h, "reads the number"),
    "a branch on a logarithm": (lambda m, h, e: h * (math.log(h.shape[0]) > 5.5), "reads the"),
    "a branch on the edges": (lambda m, h, e: h if e.numel() > 800 else -h, "reads the number"),
    "a size as a value": (lambda m, h, e: h * (torch.tensor(len(h)) > 200), "reads the number"),
    "a counted size": (lambda m, h, e: h * (torch.ones(len(h)).sum() > 200), "different nodes"),
    "the largest degree": (lambda m, h, e: h * (degree(e[1]).max() > 200), "different nodes"),
    "a value": (lambda m, h, e: h if h.max() < 1e6 else -h, "different nodes"),
    "NumPy": (lambda m, h, e: torch.tensor(h.numpy() - h.numpy().mean()), "out of torch"),
    "outgoing degrees": (lambda m, h, e: h * degree(e[0], len(h))[:, None], "outgoing edges"),
    "reversed edges": (lambda m, h, e: m.last.aggr_module(h[e[1]], e[0], dim_size=len(h)), "outg"),
    "attention over all": (lambda m, h, e: (h @ h.T).softmax(1) @ h, "different nodes"),
    "a running sum": (lambda m, h, e: h.cumsum(0), "cumsum across the nodes"),
    "a first row": (lambda m, h, e: h - h[0], "across the nodes"),
    "a slice": (_doubles_the_first_rows, "by their places"),
    "a slice of a constant": (_marks_the_first_rows, "by their places"),
    "a table": (lambda m, h, e: h + m.table, "only on the whole graph"),
    "a sliced table": (lambda m, h, e: h + m.table[: len(h)], SLICED),
    "an embedding": (lambda m, h, e: h + m.table[torch.arange(len(h))], "for each node"),
    "ids": (lambda m, h, e: h * (torch.arange(len(h)) < 200)[:, None], "node ids"),
    "the last edge": (lambda m, h, e: h.index_put([e[1]], h[e[0]]), "the last of each"),
    "a kept statistic": (_keeps_the_mean_degree, "different nodes"),
    "a cache by shape": (_keeps_degrees_by_shape, ""),
    "a shifted size": (lambda m, h, e: h if h.size(0) - 200 > 0 else -h, "reads the number"),
    "PyG's count": (lambda m, h, e: h if Data(h, e).num_nodes > 200 else -h, "reads the number"),
    "membership": (lambda m, h, e: h * torch.isin(h, h + 9), "different nodes"),
    "an extension": (_by_an_extension(torch.zeros_like), "cannot be watched"),
    "an extension in place": (_by_an_extension(torch.clone), "cannot be watched"),
    "a cache": (_keeps_its_first_degrees, ""),
}


@pytest.mark.parametrize("name", LOCAL)
def test_a_layer_of_row_wise_operations_is_answered_from_subgraphs(name):
    assert_own_answer(Written(LOCAL[name]), awkward_graph(), SUBGRAPH)


@pytest.mark.parametrize("name", NOT_LOCAL)
def test_any_other_is_answered_from_the_whole_graph(name):
    (function, reason), data = NOT_LOCAL[name], awkward_graph()
    module = Written(function)
    with Predictor(dataset=data, model=module, device="cpu") as predictor:
        assert_close(predictor.predict(range(300)), whole_graph_output(module, data))
    assert predictor.plan == WHOLE_GRAPH
    assert reason in predictor.plan_reason


def test_an_extension_may_write_the_output_itself():
    module = Around(sage(), after=lambda h: _by_an_extension(torch.clone)(None, h, None))
    assert_own_answer(module, awkward_graph(), WHOLE_GRAPH)


@pytest.mark.skipif(not pyg.conv.spline_conv.spline_basis, reason="needs PyG's compiled splines")
@pytest.mark.filterwarnings("ignore:We do not recommend")
def test_splines_are_local_and_each_counts_as_a_hop():
    data = awkward_graph()
    data.edge_attr = torch.rand(data.num_edges, 2)
    layers = [
        (pyg.SplineConv(*sizes, 2, 3), "x, edge_index, edge_attr -> x")
        for sizes in [(12, 8), (8, 5)]
    ]
    module = pyg.Sequential("x, edge_index, edge_attr", layers)
    with Predictor(dataset=data, model=module, device="cpu") as predictor:
        assert_close(predictor.predict([7]), module(data.x, data.edge_index, data.edge_attr)[[7]])
    assert predictor.plan == SUBGRAPH
    with pytest.raises(InputError, match="needs 2 numbers"):
        Predictor(dataset=data, model=module, device="cpu", fanouts=[2])


def test_what_the_watch_cannot_see_is_found_on_the_users_own_graph():
    module = Written(lambda m, h, e: h if len(repr(Data(x=h))) > 15 else -h)  # a size's digits
    assert "differs" in assert_own_answer(module, awkward_graph(), WHOLE_GRAPH).plan_reason


def test_a_large_graph_is_confirmed_on_a_part_of_it(monkeypatch):
    monkeypatch.setattr("rgat_bench.importing.parts._MAX_VALUES", 20_000)
    assert_own_answer(pyg.GCN(12, 8, 2, 5), awkward_graph(), SUBGRAPH)
    assert_own_answer(
        as_if_trained(pyg.to_hetero(sage(-1), (data := typed_graph()).metadata()), data), data
    )


@pytest.mark.parametrize("backend", [None, Plain])
@pytest.mark.parametrize("fanouts", [None, [-1, -1], [-1], [500, 500]], ids=str)
def test_fanouts_that_drop_no_edge_change_nothing(fanouts, backend):
    data, options = awkward_graph(), {"fanouts": fanouts, "backend": backend}
    assert_own_answer(pyg.GCN(12, 8, 2, 5), data, SUBGRAPH, **options)
    assert_own_answer(pyg.GCN(12, 8, 2, 5, norm="layer_norm"), data, WHOLE_GRAPH, **options)
    data.x[::7, 3] = torch.nan
    assert_own_answer(Around(pyg.GCN(12, 8, 2, 5), torch.nan_to_num), data, SUBGRAPH, **options)


def test_a_model_deeper_than_the_samplers_limit_runs_on_the_whole_graph():
    assert_own_answer(pyg.APPNP(130, 0.1), awkward_graph(), WHOLE_GRAPH)


def test_a_saturated_output_hides_no_hop():
    data = awkward_graph()
    data.x += 2000
    norm = nn.BatchNorm1d(12)
    norm.running_mean.fill_(2000)
    assert_own_answer(Around(pyg.SGConv(12, 5, 2), norm, nn.Softmax(1)), data, SUBGRAPH)


class OfTypes(nn.Module):
    def __init__(self, kind, data):
        super().__init__()
        self.layers = nn.ModuleList(kind(-1, 8, metadata=data.metadata(), heads=2) for _ in "ab")

    def forward(self, x, edge_index):
        for layer in self.layers:
            x = layer(x, edge_index)
        return x


@pytest.mark.parametrize(("kind", "plan"), [(pyg.HGTConv, SUBGRAPH), (pyg.HANConv, WHOLE_GRAPH)])
def test_layers_of_several_node_types(kind, plan):
    data = typed_graph()
    assert_own_answer(as_if_trained(OfTypes(kind, data), data), data, plan)


def test_a_predictor_makes_one_pass_over_the_whole_graph():
    sizes, module = [], sage(norm="graph_norm")
    module.register_forward_pre_hook(lambda _, arguments: sizes.append(arguments[0].shape[0]))
    with Predictor(dataset=awkward_graph(), model=module, device="cpu") as predictor:
        predictor.predict([1]).zero_()
        assert predictor.predict(range(300))[1].any()
    assert [int(size) for size in sizes].count(300) == 1


@pytest.mark.parametrize(("free", "what"), [(20_000, "the graph"), (400_000, "one step of")])
def test_a_graph_that_does_not_fit_is_refused_with_the_layer_and_the_way_out(
    monkeypatch, free, what
):
    mine = {"dataset": awkward_graph(), "model": Written(NOT_LOCAL["attention over all"][0])}
    monkeypatch.setattr("rgat_bench.host.limits.free_memory", lambda: free)
    with pytest.raises(InputError, match=rf"because Written.forward .*, and {what}.*`fanouts`"):
        Predictor(**mine, device="cpu")
    Predictor(**mine, fanouts=[2, 2], device="cpu").close()


def test_a_folder_keeps_the_order_of_the_edges_and_a_shared_store_says_that_it_has_not(monkeypatch):
    data, lstm, norm = awkward_graph(), sage(aggr="lstm"), sage(norm="layer_norm")
    monkeypatch.setenv("RGAT_BENCH_SHM", "shm")
    store("publish", "mine", dataset=data, model_name="sage")
    for module, source in (
        (lstm, {"dataset_path": write_graphbolt(data, "csv")}),
        (norm, {"store": "mine"}),
    ):
        with Predictor(**source, model=module, device="cpu") as predictor:
            assert_close(predictor.predict(range(300)), whole_graph_output(module, data))
    with pytest.raises(InputError, match=r"convs.0 \(SAGEConv\) depends on the order.*`fanouts`"):
        Predictor(store="mine", model=lstm, device="cpu")


def sampled(module, data, ids=range(300), **options):
    with Predictor(
        dataset=data, model=module, fanouts=[2, 2], device="cpu", **options
    ) as predictor:
        return predictor.predict(ids)


@pytest.mark.parametrize("sampling", ["shared", "disjoint"])
@pytest.mark.parametrize("loops", [True, False])
def test_sampled_gcn_has_the_whole_graphs_degrees_on_every_backend(sampling, loops):
    data, module = awkward_graph(), pyg.GCN(12, 8, 2, 5, add_self_loops=loops)
    options = {"ids": [20, *range(300)], "sampling": sampling}
    expected = sampled(module, data, backend="fused", **options)
    for backend in ("pyg", Plain):
        assert_close(sampled(module, data, backend=backend, **options), expected)
    assert_close(sampled(Around(module, after=torch.sin), data, **options), expected.sin())


@pytest.mark.parametrize("aggr", ["median", "lstm"])
def test_sampling_serves_a_node_without_edges(aggr):
    data, module = awkward_graph(), sage(aggr=aggr)
    expected = whole_graph_output(module, data)[5]
    for ids in [5], [5, 20], [20, 5]:
        found = sampled(module, data, ids)[ids.index(5)]
        # An LSTM reads padding up to the largest degree, which sampling changes.
        assert_close(found, expected, rtol=0, atol=0.1 if aggr == "lstm" else 1e-5)


def test_disjoint_sampling_keeps_a_norm_from_mixing_a_batch():
    data, module = awkward_graph(), sage(norm="layer_norm")
    together = sampled(module, data, [20, 47], sampling="disjoint")
    assert_close(together[:1], sampled(module, data, [20]))


def test_dropout_that_to_hetero_froze_is_refused():
    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pyg.SAGEConv((-1, -1), 5)

        def forward(self, x, edge_index):
            return functional.dropout(self.conv(x, edge_index), 0.5, self.training)

    data = typed_graph()
    with pytest.raises(InputError, match=r"another output each time.*nn\.Dropout"):
        Predictor(dataset=data, model=pyg.to_hetero(Dropping(), data.metadata()))
    frozen_off = pyg.to_hetero(Dropping().eval(), data.metadata())
    assert_own_answer(as_if_trained(frozen_off, data), data, SUBGRAPH)


@pytest.mark.parametrize(
    ("make", "values"),
    [
        (lambda: pyg.GCN(12, 8, 2, 5), lambda count: torch.randint(1, 9, [count])),
        (lambda: pyg.GCN(12, 8, 2, 5), lambda count: [0.5] * count),
        (lambda: pyg.GAT(12, 8, 2, 5, edge_dim=3), lambda count: torch.rand(count, 3)),
    ],
)
def test_an_edge_attribute_is_refused_by_name_if_the_module_could_take_it(make, values):
    data = plain_graph()
    data.weight = values(data.num_edges)
    with pytest.raises(InputError, match="the attribute weight, which would change the output"):
        Predictor(dataset=data, model=make())
    assert_own_answer(make(), data, ignore_edge_attributes=True)
    assert_own_answer(sage(), data)


@pytest.mark.parametrize("cast", ["inside", "all in float64", "by nobody"])
def test_times_in_float64_keep_their_digits(cast):
    data = plain_graph()
    data.x = 1.7e9 + data.x.double()
    module = Around(sage(), lambda x: (x - 1.7e9).float() if cast == "inside" else x - 1.7e9)
    exact = module if cast == "inside" else Around(sage(), module.before).double()
    exact.load_state_dict(module.state_dict())
    with Predictor(dataset=data, model=module if cast == "by nobody" else exact) as predictor:
        assert_close(predictor.predict(range(150)), whole_graph_output(exact, data).float())


@pytest.mark.parametrize("kind", [torch.float64, torch.int64, torch.uint8, torch.bool])
def test_features_that_fp32_holds_still_run_on_fused(kind):
    data = plain_graph()
    data.x = data.x.abs().round().to(kind)
    assert assert_own_answer(Around(sage(), lambda x: x.float()), data).backend == "fused"


def test_integers_reach_the_module_whole_or_are_refused_by_their_type(monkeypatch):
    module, data = hashed_ids()
    expected = whole_graph_output(module, data)
    assert_own_answer(module, data, SUBGRAPH)
    monkeypatch.setenv("RGAT_BENCH_SHM", "shm")
    store("publish", "mine", dataset=data, model_name="sage")
    for source in {"store": "mine"}, {"dataset_path": write_graphbolt(data, "numpy")}:
        with Predictor(**source, model=module, dtype="bf16", device="cpu") as predictor:
            assert_close(predictor.predict(range(150)), expected, rtol=0, atol=0.05)
    with pytest.raises(InputError, match="features in int64, and bf16 would round them"):
        Predictor(dataset=data, model=module, feature_dtype="bf16")
    data.x %= 50
    with pytest.raises(InputError, match=r"bf16 cannot hold .* int64 features"):
        Predictor(dataset=data, model=Around(sage(2), lambda x: x.float().sin()), dtype="bf16")


@pytest.mark.parametrize("part", ["model", "layer"])
def test_the_state_dict_of_a_compiled_model_loads(part):
    data, module = plain_graph(), sage()
    expected = whole_graph_output(module, data)
    if part == "model":
        module = torch.compile(module, backend="eager")
    else:
        module.convs[0] = torch.compile(module.convs[0], backend="eager")
    torch.save(module.state_dict(), Path("state.pt"))
    for given in {"model_name": "tests.users:sage"}, {"model": module}:
        with Predictor(dataset=data, **given, model_path="state.pt", device="cpu") as predictor:
            assert_close(predictor.predict(range(150)), expected)
        assert predictor.backend == "fused"


@pytest.mark.skipif(torch.__version__ < "2.4", reason="this torch's own ELU loses them")
def test_elu_keeps_its_digits_near_zero():
    data = plain_graph()
    data.x *= 1e-6
    module = Around(pyg.SAGEConv(12, 5, bias=False), after=functional.elu)
    assert assert_own_answer(module, data).backend == "fused"


@pytest.mark.parametrize(
    ("function", "plan"),
    [
        (lambda h, index, size: softmax(h, index, num_nodes=size), SUBGRAPH),
        (lambda h, index, size: h if size > 200 else -h, WHOLE_GRAPH),
    ],
)
def test_the_size_that_pyg_gives_to_a_message_is_followed(function, plan):
    module = Written(lambda m, h, e: m.layer(h, e))
    module.layer = GivenTheSize(function)
    assert_own_answer(module, awkward_graph(), plan)


class WithEmbeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes, self.network = nn.Embedding(300, 12), sage(aggr="min")

    def forward(self, x, edge_index, return_embedding=False):
        return self.network(x + self.nodes.weight, edge_index)


@pytest.mark.parametrize(
    ("make", "plan"),
    [(WithEmbeddings, SUBGRAPH), (lambda: pyg.LINKX(300, 12, 8, 5, 1), WHOLE_GRAPH)],
)
def test_a_table_for_the_nodes_follows_them_unless_a_layer_keeps_it(make, plan):
    data = awkward_graph()
    if make is WithEmbeddings:
        data.edge_year = torch.ones(data.num_edges)
    assert_own_answer(make(), data, plan)


@pytest.mark.parametrize("change", ["pre-hook", "aggregation", "data"])
def test_a_change_that_only_an_outlier_would_show_is_kept(monkeypatch, change):
    monkeypatch.setattr("rgat_bench.importing.parts._MAX_VALUES", 2000)
    data, module = awkward_graph(), Written(lambda m, h, e: h)
    data.x[data.edge_index[0, -9:-3]] *= 1e4
    if change == "pre-hook":
        module.first.lin_l.register_forward_pre_hook(lambda m, i: i[0].clamp(max=50))
    elif change == "aggregation":
        module.first.aggr_module.register_forward_hook(lambda m, i, out: out.clamp(max=50))
    else:
        module.function = lambda m, h, e: (h.data.clamp_(max=50), h)[1]
    assert assert_own_answer(module, data).backend == "pyg"
