"""What PyG's own collater and loader carry, the fixed-size ones carry too, or refuse by name."""

import copy
from collections import Counter
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import NeighborLoader
from torch_geometric.loader.utils import filter_data, filter_hetero_data
from torch_geometric.nn import SimpleConv
from torch_geometric.transforms import ToSparseTensor

from rgat_bench import (
    FixedSize,
    FixedSizeCollater,
    FixedSizeNeighbourLoader,
    InputError,
    StreamPackingSampler,
)

KNOWS, VISITS = ("user", "knows", "user"), ("user", "visits", "shop")
SIZE = FixedSize(16, 24, 5, node_pad_value=99, edge_pad_value=99, graph_pad_value=99)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def edges(sources, targets, count):
    return torch.stack([torch.randint(sources, [count]), torch.randint(targets, [count])])


def graph(nodes, count=None, **attributes):
    index = edges(nodes, nodes, nodes + 2 if count is None else count)
    return Data(**{"x": torch.randn(nodes, 2), "edge_index": index} | attributes)


def town(users, shops=0):
    data = HeteroData()
    if shops:
        data["shop"].x = torch.randn(shops, 3)
        data[VISITS].edge_index, data[VISITS].price = edges(users, shops, 5), torch.randn(5)
    data["user"].x, data[KNOWS].edge_index = torch.randn(users, 2), edges(users, users, 4)
    return data


def shapes(batch):
    return [
        (store._key, {name: v.shape for name, v in store.items() if torch.is_tensor(v)})
        for store in batch.stores
    ]


def assert_starts_with(padded, real):
    if isinstance(real, dict):
        for key in real:
            assert_starts_with(padded[key], real[key])
    elif torch.is_tensor(real):
        assert_close(padded[tuple(map(slice, real.shape))], real)
    elif isinstance(real, list) and torch.is_tensor(real[0]):
        for ours, theirs in zip(padded, real, strict=True):
            assert_starts_with(ours, theirs)
    else:
        assert padded[: len(real)] == real


def assert_collated_as_by_pyg(batch, graphs):
    for ours, theirs in zip(batch.stores, Batch.from_data_list(graphs).stores, strict=True):
        for name in set(theirs) - {"num_nodes"}:
            assert_starts_with(ours[name], theirs[name])


def assert_filtered_as_by_pyg(batch, data):
    """PyG's loaders end with these filters, which need no sampling library."""
    nodes = {s._key: s.n_id[s.nodes_mask] for s in batch.node_stores}
    ids = {s._key: s.e_id[s.edges_mask] for s in batch.edge_stores}
    rows, columns = (
        {s._key: s.edge_index[i, s.edges_mask] for s in batch.edge_stores} for i in (0, 1)
    )
    if isinstance(data, Data):
        expected = filter_data(data, nodes[None], rows[None], columns[None], ids[None])
    else:
        expected = filter_hetero_data(data, nodes, rows, columns, ids)
    for ours, theirs in zip(batch.stores, expected.stores, strict=True):
        for name, value in theirs.items():
            if torch.is_tensor(value):
                assert_starts_with(ours[name], value)
            else:
                assert ours[name] == value
    for store in data.edge_stores:
        key = store._key
        source, _, target = key or (None, None, None)
        ends = torch.stack([nodes[source][rows[key]], nodes[target][columns[key]]])
        assert torch.equal(store.edge_index[:, ids[key]], ends)


class Opaque:
    def __init__(self, value):
        self.value = value


OPAQUE = Opaque(1)
VALUES = {
    "text": lambda n: "g" * n,
    "number": lambda n: n / 2,
    "flag": lambda n: True,
    "scalar": lambda n: torch.tensor(n),
    "names": lambda n: [f"n{i}" for i in range(n)],
    "tags": lambda n: ["t"] * (9 - n),
    "opaque": lambda n: OPAQUE,
    "views": lambda n: [torch.randn(n, 2), torch.randn(n)],
    "parts": lambda n: {"a": torch.randn(n, 2), "b": {"c": torch.randn(n)}},
    "facts": lambda n: {"a": torch.randn(1, 2), "b": "text", "c": n},
    "edge_index": lambda n: EdgeIndex(edges(n, n, 4), sparse_size=(n, n)),
    "root_index": lambda n: n - 1,
    "centre_index": lambda n: torch.tensor([n - 1]),
    "parent_index": lambda n: torch.randint(n, [n]),
    "edge_label_index": lambda n: edges(n, n, 9),
    "face": lambda n: torch.randint(n, [3, 9]),
}


@pytest.mark.parametrize("name", VALUES)
def test_the_collater_carries_what_pygs_does_in_one_shape_with_ids_in_range(name):
    collate, batches = FixedSizeCollater(SIZE), []
    for counts in ([3, 5], [2], [6, 2, 3]):
        graphs = [graph(n, **{name: VALUES[name](n)}) for n in counts]
        batches.append(batch := collate(graphs))
        assert_collated_as_by_pyg(batch, graphs)
        if "index" in name or name == "face":
            real = Batch.from_data_list(graphs)[name].shape[-1]
            assert not batch.nodes_mask[batch[name][..., real:]].any()
    sizes = [batch.apply(lambda value: getattr(value, "shape", None))[name] for batch in batches]
    assert name in ("names", "tags") or sizes[0] == sizes[1] == sizes[2]


def test_typed_ids_stay_in_range():
    graphs = [town(3, 2), town(4, 1)]
    for data in graphs:
        data[VISITS].edge_label_index = edges(3, 1, 2)
    batch = FixedSizeCollater(SIZE)(graphs)
    assert_collated_as_by_pyg(batch, graphs)
    users, shops = batch[VISITS].edge_label_index
    assert batch["user"].nodes_mask[users].tolist() == [True] * 4 + [False] * 6
    assert batch["shop"].nodes_mask[shops].tolist() == [True] * 4 + [False] * 6


def test_a_mask_never_selects_padding():
    data = graph(3, train_mask=torch.ones(3, dtype=torch.bool))
    for batch in FixedSizeCollater(SIZE)([data]), *FixedSizeNeighbourLoader(data, [2], size=SIZE):
        assert torch.equal(batch.train_mask, batch.nodes_mask)


def test_the_collater_takes_numpy_arrays_as_tensors():
    graphs = [graph(n, y=torch.randn(1), edge_attr=torch.randn(n + 2, 2)) for n in (3, 5)]
    arrays = [copy.copy(data).apply(torch.Tensor.numpy) for data in graphs]
    arrays[0].x = arrays[0].x[::-1].astype(">f4")[::-1]
    assert_collated_as_by_pyg(FixedSizeCollater(SIZE)(arrays), graphs)
    assert FixedSize.from_loader([Batch.from_data_list(arrays)]) == FixedSize(9, 13, 3)
    assert isinstance(arrays[0].x, np.ndarray)


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_a_type_that_a_graph_lacks_is_one_with_no_members(order):
    graphs = [town(3), town(4, 2), town(2, 3)]
    del graphs[2][KNOWS]
    batch = FixedSizeCollater(SIZE)([graphs[i] for i in order])
    graphs[0]["shop"].x, graphs[0][VISITS].price = torch.empty(0, 3), torch.empty(0)
    graphs[0][VISITS].edge_index = graphs[2][KNOWS].edge_index = edges(1, 1, 0)
    expected = Batch.from_data_list([graphs[i] for i in order])
    for key in "user", "shop", KNOWS, VISITS:
        for name, value in expected[key].items():
            assert_starts_with(batch[key][name], value)
    assert batch["shop"].nodes_mask.sum() == 5


def test_a_graph_may_lack_edges():
    lonely, linked = Data(x=torch.ones(2, 2)), graph(3, edge_attr=torch.randn(5, 4))
    batch = FixedSizeCollater(SIZE)([lonely, linked])
    assert torch.equal(batch.edge_index[:, batch.edges_mask], linked.edge_index + 2)
    assert torch.equal(batch.edge_attr[batch.edges_mask], linked.edge_attr)


def test_a_type_that_a_whole_batch_lacks_comes_from_the_examples_or_is_named():
    dataset = [town(9), town(9, 2), town(9)]
    packer = StreamPackingSampler(dataset, SIZE)
    with pytest.raises(InputError, match=r"only some batches have .*'shop'.*`examples`"):
        list(DataLoader(dataset, batch_sampler=packer, collate_fn=FixedSizeCollater(SIZE)))
    collate = FixedSizeCollater(SIZE, examples=[dataset[1]])
    batches = list(DataLoader(dataset, batch_sampler=packer, collate_fn=collate))
    assert shapes(batches[0]) == shapes(batches[1]) == shapes(batches[2])
    assert [int(batch["shop"].nodes_mask.sum()) for batch in batches] == [0, 2, 0]


def test_a_skipped_graphs_types_leave_no_trace_in_the_packer():
    packer = StreamPackingSampler([town(9, 2), town(3)], FixedSize(3, 4), skip_oversize=True)
    assert list(packer) == [[1]]


def test_an_attribute_keeps_its_owner_when_sizes_coincide():
    collate = FixedSizeCollater(SIZE)
    sizes = [(3, 5), (4, 4), (1, 1)]
    batches = [collate([graph(n, e, y=torch.ones(1), weight=torch.ones(e))]) for n, e in sizes]
    assert shapes(batches[0]) == shapes(batches[1]) == shapes(batches[2])


def test_one_collater_serves_datasets_of_other_widths_and_types():
    collate = FixedSizeCollater(SIZE)
    for data in graph(3, y=torch.ones(1)), graph(3, x=torch.ones(3, 7)), town(3):
        assert_collated_as_by_pyg(collate([data]), [data])


@pytest.mark.parametrize(
    ("batches", "name"),
    [
        ([[{}, {"y": torch.ones(1)}]], "'y'"),
        ([[{"pos": torch.ones(3, 2)}, {}]], "'pos'"),
        ([[{"x": torch.ones(3, 2)}, {"x": torch.ones(3, 4)}]], "'x'"),
        ([[{"face": edges(3, 3, 1)}, {"face": edges(3, 3, 2)}]], "'face'"),
        ([[{"face": edges(3, 3, 1)}], [{"face": edges(3, 3, 2)}]], "'face'"),
        ([[{"x": torch.eye(3).to_sparse()}]], "'x'"),
        ([[{"adj_t": torch.eye(3).to_sparse()}]], "'adj_t'.*edge_index"),
        ([[{"edge_index": torch.tensor([[0], [3]])}]], "'edge_index' has the id 3"),
        ([[{"edge_index": torch.zeros(2, 3)}]], "'edge_index'"),
        ([[{"batch_id": torch.arange(3)}]], "'batch_id'"),
    ],
)
def test_what_cannot_have_one_shape_is_named(batches, name):
    collate = FixedSizeCollater(SIZE)
    with pytest.raises(InputError, match=name):
        [collate([graph(3, **attributes) for attributes in batch]) for batch in batches]


def test_trimming_cuts_lists_and_never_leaves_an_id_of_a_removed_node():
    collate = FixedSizeCollater(FixedSize(5, 24), "trim-nodes")
    batch = collate([graph(8, names=list("abcdefgh"), root_index=torch.tensor([3]))])
    assert batch.names == [list("abcd"), [None]]
    assert batch.root_index.tolist() == [3, 4]
    with pytest.raises(InputError, match="'root_index' names a node that trimming would remove"):
        collate([graph(8, root_index=torch.tensor([4]))])


@pytest.mark.filterwarnings("ignore:Sparse", "ignore:Converting sparse")
@pytest.mark.parametrize(
    "layout", [None, torch.sparse_coo, torch.sparse_csr], ids=["dgl", "coo", "csr"]
)
def test_a_sparse_adjacency_comes_along_as_edges_and_weights(layout):
    """With no layout it is torch-sparse's own class, where the DGL environment has that."""
    pairs = torch.randperm(36)[:14]
    index = torch.stack([pairs // 6, pairs % 6])
    data = ToSparseTensor(layout=layout)(graph(6, edge_index=index, edge_weight=torch.rand(14)))
    expected = SimpleConv()(data.x, data.adj_t)
    loaded = next(iter(FixedSizeNeighbourLoader(data, [99], batch_size=6)))
    collated = FixedSizeCollater(FixedSize.from_loader([data]))([data])
    for batch in loaded, collated:
        assert_close(SimpleConv()(batch.x, batch.edge_index, batch.edge_weight)[:6], expected)
    assert "edge_index" not in data


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_typed_sparse_adjacency_keeps_its_direction():
    data = town(5, 2)
    data[VISITS].edge_index = torch.tensor([[4, 0, 3, 1, 4], [1, 1, 0, 0, 0]])
    batch = FixedSizeCollater(SIZE)([ToSparseTensor()(data)])[VISITS]
    ours, theirs = (
        sorted(zip(*store.edge_index[:, real].tolist(), store.price[real].tolist(), strict=True))
        for store, real in [(batch, batch.edges_mask), (data[VISITS], slice(None))]
    )
    assert ours == theirs


@settings(max_examples=25)
@given(st.integers(0, 999), st.lists(st.integers(1, 4), min_size=1, max_size=3), st.data())
def test_a_loader_with_no_size_lasts_for_every_epoch(seed, fanouts, choices):
    torch.manual_seed(seed)
    data, input_type = choices.draw(st.sampled_from([(graph(40, 160), None), (town(9, 6), "shop")]))
    seeds = choices.draw(st.lists(st.integers(0, 5), min_size=1, max_size=8))  # with repeats
    options = {
        "batch_size": choices.draw(st.integers(1, 5)),
        "shuffle": choices.draw(st.booleans()),
    }
    loader = FixedSizeNeighbourLoader(
        data, fanouts, torch.tensor(seeds), input_type=input_type, **options
    )
    batches = [batch for _ in range(6) for batch in loader]
    for batch in batches:
        assert shapes(batch) == shapes(batches[0])
        assert_filtered_as_by_pyg(batch, data)


def test_the_lasting_size_follows_the_degrees_and_not_the_one_hub():
    targets = torch.cat([torch.arange(1, 500), torch.zeros(499, dtype=torch.long)])
    data = graph(500, edge_index=torch.stack([torch.arange(998) % 500, targets]))
    assert FixedSizeNeighbourLoader(data, [10], batch_size=8).size == FixedSize(26, 18)


@pytest.mark.parametrize("size", [None, FixedSize(6, 5, node_pad_value=99, edge_pad_value=99)])
def test_the_loader_carries_what_pygs_does(size):
    data = graph(20, 70, edge_attr=torch.randn(70, 2), weight=np.arange(70.0), y=np.arange(20))
    data.update(
        {"title": "g", "classes": 3, "prior": torch.rand(3), "node_index": torch.arange(20)}
    )
    for batch in FixedSizeNeighbourLoader(
        data, [3, 2], batch_size=3, size=size, oversize="trim-both"
    ):
        assert_filtered_as_by_pyg(batch, data)
        assert len(batch.y) == len(batch.x)
        assert len(batch.weight) == len(batch.edge_attr) == batch.edge_index.shape[1]
        assert batch.n_id.max() < 20
        assert batch.e_id.max() < 70


def test_the_loader_carries_lists_strings_and_the_graphs_own_ids():
    names = np.array(list("abcdefgh"))
    data = graph(8, names=names, words=names.tolist(), n_id=torch.arange(8) + 100)
    for batch in FixedSizeNeighbourLoader(data, [2], batch_size=2, size=SIZE):
        real = names[batch.n_id[batch.nodes_mask].numpy() - 100].tolist()
        assert batch.names == batch.words == real + [None] * (16 - len(real))


@pytest.mark.parametrize("count", [7, 22], ids=["of the graph", "of each edge"])
def test_the_loader_renumbers_ids_and_sends_unsampled_ones_to_padding(count):
    data = graph(20, edge_label_index=edges(20, 20, count))
    for batch in FixedSizeNeighbourLoader(data, [2], batch_size=4):
        ours, theirs = batch.edge_label_index, data.edge_label_index
        if count == data.num_edges:
            assert not batch.nodes_mask[ours[:, ~batch.edges_mask]].any()
            ours, theirs = ours[:, batch.edges_mask], theirs[:, batch.e_id[batch.edges_mask]]
        sampled = torch.isin(theirs, batch.n_id[batch.nodes_mask])
        assert torch.equal(batch.nodes_mask[ours], sampled)
        assert torch.equal(batch.n_id[ours][sampled], theirs[sampled])


def test_the_loader_renumbers_typed_ids():
    data = town(9, 6)
    data[VISITS].edge_label_index = data[VISITS].edge_index[:, :3]
    batch = next(iter(FixedSizeNeighbourLoader(data, [9], input_type="shop", batch_size=6)))
    users, shops = batch[VISITS].edge_label_index
    ends = torch.stack([batch["user"].n_id[users], batch["shop"].n_id[shops]])
    assert torch.equal(ends, data[VISITS].edge_label_index)


def test_parallel_edges_are_drawn_alike_and_none_twice():
    data = graph(2, edge_index=torch.tensor([[1] * 4, [0] * 4]))
    loader, drawn = FixedSizeNeighbourLoader(data, [2], torch.tensor([0])), Counter()
    for _ in range(100):
        (batch,) = loader
        drawn.update(set(batch.e_id[batch.edges_mask].tolist()))
    assert drawn.total() == 200
    assert min(drawn[edge] for edge in range(4)) > 30


@pytest.mark.parametrize(
    ("attributes", "seeds", "name"),
    [
        ({"x": torch.eye(3).to_sparse()}, None, "'x'"),
        ({"tokens": [torch.ones(n) for n in (1, 2, 4)]}, None, "'tokens'"),
        ({"edge_index": torch.tensor([[-1], [0]])}, None, "'edge_index' has the id -1"),
        ({}, torch.tensor([3]), "input_nodes"),
    ],
)
def test_what_the_loader_cannot_carry_is_named(attributes, seeds, name):
    with pytest.raises(InputError, match=name):
        FixedSizeNeighbourLoader(graph(3, **attributes), [2], seeds)


@pytest.mark.dgl  # whose environment has torch-sparse
@pytest.mark.filterwarnings("ignore:Using 'NeighborSampler'")
def test_beside_dgl_pygs_own_loader_gives_the_same_batches_and_they_can_be_padded():
    data = graph(20, 50, edge_attr=torch.randn(50, 2), y=np.arange(20), title="g")
    loader = FixedSizeNeighbourLoader(data, [99, 99], batch_size=6)
    collate, padded = FixedSizeCollater(loader.size), []
    for ours, theirs in zip(loader, NeighborLoader(data, [-1, -1], batch_size=6), strict=True):
        assert ours.title == theirs.title
        for ids, mask, name in ("n_id", "nodes_mask", "y"), ("e_id", "edges_mask", "edge_attr"):
            order = ours[ids][ours[mask]].argsort()
            assert_close(ours[name][order], theirs[name][theirs[ids].argsort()])
        padded.append(collate([theirs]))
        assert torch.equal(padded[-1].input_id[: theirs.batch_size], theirs.input_id)
        assert shapes(padded[-1]) == shapes(padded[0])
