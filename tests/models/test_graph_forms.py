"""A module gets the graph as its user has it, and so gives its own forward pass on any."""

import random
from itertools import product

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import degree

import rgat_bench
from rgat_bench import InputError, Predictor
from rgat_bench.importing import arguments, parts
from tests.users import (
    SUBGRAPH,
    WHOLE_GRAPH,
    assert_gives,
    own_output,
    plain_graph,
    random_edges,
    sage,
    typed_graph,
    typed_sage,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WIDTH = 6
TRANSFORMS = {
    "undirected": T.ToUndirected(),
    "self-loops": T.AddSelfLoops(),
    "normalised": T.NormalizeFeatures(),
    "node split": T.RandomNodeSplit(num_val=2, num_test=3),
    "sorted": lambda data: data.sort(sort_by_row=False),
    "subgraph": lambda data: data.subgraph({"user": torch.arange(2, data["user"].num_nodes)}),
    "link split": lambda data: T.RandomLinkSplit(
        edge_types=("item", "rated_by", "user"), add_negative_train_samples=False
    )(data)[0],
}


@st.composite
def graphs(draw):
    """Has its types, relations and attributes in any order, some empty and some featureless."""
    torch.manual_seed(draw(st.integers(0, 999)))
    counts = {"user": 31, "item": 23, "tag": draw(st.sampled_from([0, 1, 9]))}
    data = HeteroData()
    for name in draw(st.permutations(list(counts))):
        count = counts[name]
        values = {"x": torch.rand(count, WIDTH), "age": torch.rand(count), "num_nodes": count}
        kinds = [["x"], ["x", "age"], ["x", "num_nodes"], ["num_nodes"], ["num_nodes", "age"]]
        for key in draw(st.permutations(draw(st.sampled_from(kinds)))):
            data[name][key] = values[key]
    data["user"].y = torch.randint(3, [counts["user"]])
    others = [(a, "to", b) for a, b in product(counts, repeat=2)]
    others = draw(st.lists(st.sampled_from(others), max_size=3, unique=True))
    for source, name, target in draw(st.permutations([("item", "rated_by", "user"), *others])):
        count = draw(st.sampled_from([0, 1, 5, 60])) if name == "to" else 70
        count *= bool(counts[source] and counts[target])
        values = {"edge_index": random_edges(counts[source], counts[target], count)}
        values |= {"edge_attr": torch.rand(count, 2)} if draw(st.booleans()) else {}
        for key in draw(st.permutations(list(values))):
            data[source, name, target][key] = values[key]
    return data


def transformed(data, names):
    for name in sorted(names, key=list(TRANSFORMS).index):  # PyG cannot sort after a link split
        if name != "self-loops" or not data.collect("edge_attr", allow_empty=True):
            data = TRANSFORMS[name](data)
    return data


class Reader(nn.Module):
    def __init__(self, data):
        super().__init__()
        self.kinds = nn.Embedding(len(data.node_types), WIDTH)
        self.convs = nn.ModuleList(pyg.SAGEConv(WIDTH, WIDTH) for _ in data.edge_types)
        self.head = nn.Linear(WIDTH, 3)

    def rows(self, data):
        """A type without features gets the row of its place among the types."""
        return {
            name: store.x if "x" in store else self.kinds.weight[place].expand(store.num_nodes, -1)
            for place, (name, store) in enumerate(data.node_items())
        }


class Joined(Reader):
    def __init__(self, data):
        super().__init__(data)
        self.conv = pyg.RGCNConv(WIDTH, 3, len(data.edge_types), aggr="sum")

    def forward(self, data):
        joined = data.to_homogeneous(node_attrs=[], edge_attrs=[])
        out = self.conv(self.kinds(joined.node_type), joined.edge_index, joined.edge_type)
        return out[joined.node_type == data.node_types.index("user")]


class ByPlace(Reader):
    def forward(self, data):
        x = self.rows(data)
        for conv, ((source, _, target), store) in zip(self.convs, data.edge_items(), strict=True):
            x[target] = conv((x[source], x[target]), store.edge_index).tanh()
        return self.head(x["user"])


class Skipping(Reader):
    def forward(self, data):
        x = self.rows(data)
        for conv, (key, edges) in zip(self.convs, data.edge_index_dict.items(), strict=True):
            if edges.numel() > 0:
                x[key[2]] = conv((x[key[0]], x[key[2]]), edges).tanh()
        return self.head(x["user"]).squeeze()


class WhatIsThere(Reader):
    def forward(self, data):
        x = self.rows(data)
        for place, (name, age) in enumerate(data.collect("age", allow_empty=True).items()):
            x[name] = x[name] + (1 + place) * age[:, None]
        for conv, ((source, _, target), store) in zip(self.convs, data.edge_items(), strict=True):
            scale = 2 if "edge_attr" in store else 1
            x[target] = x[target] + scale * conv((x[source], x[target]), store.edge_index)
        return self.head(x["user"])


@pytest.mark.parametrize("kind", [Joined, ByPlace, Skipping, WhatIsThere])
@pytest.mark.parametrize("examples", [4, pytest.param(40, marks=pytest.mark.slow)])
def test_modules_that_read_the_graph_in_any_way_give_their_own_forward_pass(kind, examples):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(
        graphs(),
        st.sets(st.sampled_from(list(TRANSFORMS)), max_size=3),
        st.booleans(),
        st.sampled_from([10**7, 4000]),
    )
    def holds(given_graph, transforms, is_saved, checked_values):
        random.seed(0)  # PyG's transforms draw from Python's generator too
        module = kind(data := transformed(given_graph, transforms))
        torch.save(data, "graph.pt")
        graph = {"dataset_path": "graph.pt"} if is_saved else {"dataset": data}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(parts, "_MAX_VALUES", checked_values)
            assert_gives(own_output(module, data), **graph, model=module)

    holds()


def featureless_first():
    data = HeteroData()
    data["user"].num_nodes, data["item"].x = 40, torch.rand(30, WIDTH)
    data["user", "rates", "item"].edge_index = random_edges(40, 30, 90)
    return T.ToUndirected()(data)


@pytest.fixture
def reversing_the_types(monkeypatch):
    """Makes the graph that we rebuild differ from the user's."""
    rebuild = arguments.graph_object

    def reversed_graph(*given):
        data = rebuild(*given)
        data._node_store_dict["user"] = data._node_store_dict.pop("user")
        return data

    monkeypatch.setattr(arguments, "graph_object", reversed_graph)


@pytest.mark.parametrize("checked_values", [10**7, 4000])
def test_a_fault_in_the_rebuilt_graph_is_refused(reversing_the_types, monkeypatch, checked_values):
    monkeypatch.setattr(parts, "_MAX_VALUES", checked_values)
    module = Joined(data := featureless_first())
    with pytest.raises(InputError, match="another output on your own graph"):
        Predictor(dataset=data, model=module, node_type="user", device="cpu")


def test_verify_judges_by_the_users_own_object(reversing_the_types, monkeypatch):
    from rgat_bench.analysis.verifying import verify_engine
    from rgat_bench.engine.settings import EngineSettings

    monkeypatch.setattr("rgat_bench.importing.importer.require_own_answer", lambda *_: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    module = Joined(data := featureless_first())
    options = {"dataset": data, "model": module, "node_type": "user", "device": "cpu"}
    assert not verify_engine(EngineSettings.of(options), None, only_full_batch=True).passed


def test_a_shared_store_keeps_the_order(monkeypatch):
    monkeypatch.setenv("RGAT_BENCH_SHM", "shared")
    module = Joined(data := featureless_first())
    rgat_bench.store("publish", "mine", dataset=data, node_type="user", model_name="sage")
    assert_gives(own_output(module, data), store="mine", model=module)


class Structural(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = sage(1)

    def forward(self, x, edge_index):
        x = degree(edge_index[1], 150).log1p()[:, None] if x is None else x
        return self.body(x, edge_index)


def test_a_graph_without_features_gives_none():
    data, module = Data(num_nodes=150, edge_index=plain_graph().edge_index), Structural()
    assert_gives(own_output(module, None, data.edge_index), dataset=data, model=module)
    with pytest.raises(InputError, match="x is None; PyG's transform Constant"):
        Predictor(dataset=data, model=sage(1), device="cpu")


class Padding(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = sage(2)

    def forward(self, x, edge_index):
        return self.body(torch.cat([x, x.new_ones(x.size(0), 2)], 1), edge_index)


def test_features_of_no_columns_stay_so(monkeypatch):
    data, module = Data(torch.empty(150, 0), plain_graph().edge_index), Padding()
    expected = own_output(module, data.x, data.edge_index)
    assert_gives(expected, dataset=data, model=module)
    monkeypatch.setenv("RGAT_BENCH_SHM", "shared")
    rgat_bench.store("publish", "mine", dataset=data, model_name="sage")
    assert_gives(expected, store="mine", model=module)


def test_a_placeholder_of_no_columns_keeps_a_module_on_the_kernels():
    data = featureless_first()
    data["user"].x, data["user"].node_id = torch.empty(40, 0), torch.arange(40)
    module = Recommender(data, "node_id")
    mine = {"dataset": data, "model": module, "node_type": "user", "method": "embed"}
    assert assert_gives(module.embed(data)["user"].detach(), **mine).backend == "fused"


class SkippingDicts(nn.Module):
    def __init__(self, data):
        super().__init__()
        layers = ({r: pyg.SAGEConv(WIDTH, WIDTH) for r in data.edge_types} for _ in range(2))
        self.convs = nn.ModuleList(map(pyg.HeteroConv, layers))

    def forward(self, x_dict, edge_index_dict):
        present = {key: edges for key, edges in edge_index_dict.items() if edges.numel()}
        for conv in self.convs:
            x_dict = {name: rows.tanh() for name, rows in conv(x_dict, present).items()}
        return x_dict["user"]


def rarely_tagged(users):
    data = HeteroData()
    data["user"].x, data["tag"].x = torch.randn(users, WIDTH), torch.randn(30, WIDTH)
    data["user", "follows", "user"].edge_index = random_edges(users, users, 3 * users)
    data["tag", "marks", "user"].edge_index = torch.tensor([[0, 1], [11, 12]])
    data["user", "has", "tag"].edge_index = random_edges(users, 30, 60)
    data["tag", "implies", "tag"].edge_index = random_edges(30, 30, 0)
    return data


def test_a_module_skips_a_relation_at_a_time_before_its_first_edge():
    module = SkippingDicts(data := rarely_tagged(100))
    marks = data.edge_types[1]
    data[marks].when = torch.tensor([5, 6])
    early = own_output(module, data.x_dict, data.edge_index_dict | {marks: random_edges(1, 1, 0)})
    late = own_output(module, data.x_dict, data.edge_index_dict)
    assert not torch.allclose(early[13], late[13], atol=1e-3)
    mine = {"dataset": data, "model": module, "node_type": "user", "device": "cpu"}
    with Predictor(**mine, time_attribute="when") as predictor:
        found = predictor.predict([13, 13], time=[4, 6])
        torch.testing.assert_close(found, torch.stack([early[13], late[13]]))


def test_the_last_edge_of_a_relation_that_a_module_would_skip_cannot_be_removed():
    module = SkippingDicts(data := rarely_tagged(100))
    marks = data.edge_types[1]
    with Predictor(dataset=data, model=module, node_type="user", device="cpu") as predictor:
        predictor.add(new_edges={marks: [[3], [20]]})
        predictor.remove_edges({marks: data[marks].edge_index})
        with pytest.raises(InputError, match="the last of them cannot be removed"):
            predictor.remove_edges({marks: [[3], [20]]})
        left = data.edge_index_dict | {marks: torch.tensor([[3], [20]])}
        torch.testing.assert_close(predictor.predict(), own_output(module, data.x_dict, left))


def test_an_empty_relation_stays_empty_until_a_call_adds_to_it():
    module = SkippingDicts(data := rarely_tagged(30_000))
    expected, edge = own_output(module, data.x_dict, data.edge_index_dict), torch.tensor([[5], [7]])
    grown = own_output(module, data.x_dict, data.edge_index_dict | {data.edge_types[3]: edge})
    assert not torch.allclose(grown[11], expected[11], atol=1e-3)
    with Predictor(dataset=data, model=module, node_type="user", device="cpu") as predictor:
        assert predictor.plan == SUBGRAPH
        torch.testing.assert_close(predictor.predict([11, 12, 13]), expected[11:14])
        found = predictor.predict([11], new_edges={data.edge_types[3]: edge})
        torch.testing.assert_close(found, grown[11:12])


def test_the_checked_seeds_reach_every_relation_and_have_no_edge_and_one():
    from rgat_bench.graph.telling import telling_seeds
    from rgat_bench.graph.topology import Graph, Relation, compress

    rng = np.random.default_rng(0)
    follows = rng.integers(5000, size=(2, 200_000))
    follows = np.hstack([follows[:, follows[1] < 4998], [[0], [4998]]])
    edges = {("a", "a"): follows, ("b", "a"): [[1, 2, 3], [70, 80, 90]], ("c", "b"): [[0], [2]]}
    counts = {"a": 5000, "b": 9, "c": 9}
    adjacency = {
        Relation(u, "to", v): compress([np.array(each)], counts[v])
        for (u, v), each in edges.items()
    }
    assert {70, 80, 4998, 4999} <= set(telling_seeds(Graph(counts, adjacency), "a"))


class Squeezing(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.conv, self.norm = pyg.ResGatedGraphConv(12, 1), norm

    def forward(self, x, edge_index):
        return self.conv(self.norm(x), edge_index).squeeze()


def test_a_bare_squeeze_survives_a_subgraph_of_one_node():
    data, module = plain_graph(), Squeezing(nn.Identity())
    data.edge_index = data.edge_index[:, data.edge_index[1] != 7]
    data = T.AddSelfLoops()(data)
    predictor = assert_gives(
        own_output(module, data.x, data.edge_index), dataset=data, model=module
    )
    assert predictor.plan == SUBGRAPH
    sampled = {"model": Squeezing(pyg.LayerNorm(12)), "fanouts": [2], "device": "cpu"}
    with Predictor(dataset=data, **sampled) as predictor:
        assert predictor.predict([7]).shape == (1, 1)


@pytest.mark.parametrize("options", [{}, {"backend": "pyg"}, {"dtype": "int8"}], ids=str)
@pytest.mark.parametrize("form", ["object", "file", "store"])
@pytest.mark.slow
def test_a_type_without_nodes_can_gain_some(options, form, monkeypatch):
    data, relation = typed_graph(), ("coupon", "given_to", "user")
    data["coupon"].x = torch.empty(0, 4)
    data[relation].edge_index = data["user", "holds", "coupon"].edge_index = random_edges(1, 1, 0)
    module, row, edge = typed_sage(data), torch.randn(1, 4), torch.tensor([[0], [5]])
    torch.save(data, "graph.pt")
    monkeypatch.setenv("RGAT_BENCH_SHM", "shared")
    rgat_bench.store("publish", "mine", dataset=data, model_name="sage")
    graph = {
        "object": {"dataset": data},
        "file": {"dataset_path": "graph.pt"},
        "store": {"store": "mine"},
    }[form]
    tolerance = {"rtol": 0, "atol": 0.1 if "dtype" in options else 1e-4}
    with Predictor(**graph, model=module, device="cpu", **options) as predictor:
        assert predictor.backend == options.get("backend", "fused")
        expected = own_output(module, data.x_dict, data.edge_index_dict)
        torch.testing.assert_close(predictor.predict(), expected, **tolerance)
        grown = data.x_dict | {"coupon": row}, data.edge_index_dict | {relation: edge}
        found = predictor.predict([5], new_nodes={"coupon": row}, new_edges={relation: edge})
        torch.testing.assert_close(found, own_output(module, *grown)[5:6], **tolerance)


class Recommender(nn.Module):
    def __init__(self, data, name):
        super().__init__()
        self.name, self.users = name, nn.Embedding(40, WIDTH)
        self.body = pyg.to_hetero(sage(WIDTH), data.metadata())

    def embed(self, data):
        rows = {"user": self.users(data["user"][self.name]), "item": data["item"].x}
        return self.body(rows, data.edge_index_dict)

    def forward(self, data):
        rows = self.embed(data)
        return rows["user"] @ rows["item"].T


@pytest.mark.parametrize("name", ["node_id", "n_id"])
@pytest.mark.slow
def test_a_type_may_have_only_ids_and_the_outputs_may_be_one_for_each_item(name):
    data = featureless_first()
    del data["user"].num_nodes
    data["user"][name] = torch.arange(40)
    module = Recommender(data, name)
    mine, scores = {"dataset": data, "model": module, "node_type": "user"}, own_output(module, data)
    assert_gives(module.embed(data)["user"].detach(), **mine, method="embed")
    assert assert_gives(scores, **mine).plan == WHOLE_GRAPH
    written = np.load(rgat_bench.predict(**mine, output="scores.npy", device="cpu"))
    torch.testing.assert_close(torch.from_numpy(written), scores)
    with pytest.raises(InputError, match="number of outputs that depends on the graph"):
        Predictor(**mine, fanouts=[1, 1], device="cpu")


@pytest.mark.slow
def test_thirty_types_of_unlike_widths_are_local():
    data, rng = HeteroData(), np.random.default_rng(0)
    for number in range(30):
        data[f"t{number}"].x = torch.randn(40, 1 + 3 * number)
    for number in range(100):
        relation = f"t{rng.integers(30)}", f"r{number}", f"t{number % 30}"
        data[relation].edge_index = random_edges(40, 40, 100)
    layers = {
        r: pyg.SAGEConv((data[r[0]].x.shape[1], data[r[2]].x.shape[1]), 9) for r in data.edge_types
    }
    module = pyg.Sequential("x, edge_index", [(pyg.HeteroConv(layers), "x, edge_index -> x")])
    with Predictor(dataset=data, model=module, node_type="t0", device="cpu") as predictor:
        assert predictor.plan == SUBGRAPH


class SparseInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights, self.conv = nn.Parameter(torch.randn(12, 8)), pyg.SAGEConv(8, 3)

    def forward(self, x, edge_index):
        return self.conv(torch.sparse.mm(x.coalesce(), self.weights), edge_index)


def test_sparse_features_stay_sparse_if_they_are_wide_or_the_module_insists():
    count, data = 200_000, plain_graph()
    data.x, module = data.x.relu().to_sparse(), SparseInput()
    assert_gives(own_output(module, data.x, data.edge_index), dataset=data, model=module)
    identity = torch.sparse_coo_tensor(torch.arange(count).repeat(2, 1), torch.ones(count))
    data, module = Data(identity, random_edges(count, count, count)), pyg.GCNConv(count, 4)
    torch.save(data, "graph.pt")
    assert_gives(own_output(module, data.x, data.edge_index), dataset_path="graph.pt", model=module)
