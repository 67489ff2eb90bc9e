from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, RandomSampler
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.nn import SAGEConv, global_mean_pool

from rgat_bench import (
    FixedSize,
    FixedSizeCollater,
    FixedSizeNeighbourLoader,
    InputError,
    StreamPackingSampler,
    combine,
)

CITES, WRITES = ("paper", "cites", "paper"), ("author", "writes", "paper")
CONV = SAGEConv(3, 2)
seeded = settings(max_examples=50)


def edges(sources, targets, count):
    return torch.stack([torch.randint(sources, [count]), torch.randint(targets, [count])])


def plain(nodes, count):
    attributes = {"x": torch.randn(nodes, 3), "edge_attr": torch.randn(count, 2)}
    return Data(edge_index=edges(nodes, nodes, count), y=torch.ones(1), name="g", **attributes)


def typed(nodes, count):
    graph = HeteroData(y=torch.ones(1))
    graph["paper"].x, graph["author"].x = torch.randn(nodes, 3), torch.randn(9 - nodes, 3)
    graph[CITES].edge_index = edges(nodes, nodes, count)
    graph[WRITES].edge_index = edges(9 - nodes, nodes, 12 - count)
    return graph


@st.composite
def datasets(draw):
    torch.manual_seed(draw(st.integers(0, 999)))
    make = draw(st.sampled_from([plain, typed]))
    sizes = st.tuples(st.integers(1, 8), st.integers(0, 12))
    return [make(*size) for size in draw(st.lists(sizes, min_size=1, max_size=12))]


def collater(size, oversize="error"):
    return FixedSizeCollater(size, oversize, graph_attributes=["y"])


def papers(graph):
    return graph["paper"] if isinstance(graph, HeteroData) else graph


def shapes(batch):
    return [{k: v.shape for k, v in s.items() if torch.is_tensor(v)} for s in batch.stores]


@torch.no_grad()
def logits(graph):
    if isinstance(graph, Data):
        return CONV(graph.x, graph.edge_index)
    x, index = graph.x_dict, graph.edge_index_dict
    return CONV(x["paper"], index[CITES]) + CONV((x["author"], x["paper"]), index[WRITES])


def assert_edges_join_their_own_kind(batch):
    for store in batch.edge_stores:
        ends = (batch, batch) if isinstance(batch, Data) else (batch[store._key[0]], papers(batch))
        for nodes, index in zip(ends, store.edge_index, strict=True):
            assert torch.equal(nodes.nodes_mask[index], store.edges_mask)


@seeded
@given(datasets())
def test_packed_batches_have_one_shape_and_padding_changes_no_logit(dataset):
    size = FixedSize(20, 25, graphs=4, node_pad_value=1e3)
    packer = StreamPackingSampler(dataset, size)
    packs, batches = (
        list(packer),
        list(DataLoader(dataset, batch_sampler=packer, collate_fn=collater(size))),
    )
    assert [index for pack in packs for index in pack] == list(range(len(dataset)))
    for pack, batch in zip(packs, batches, strict=True):
        assert shapes(batch) == shapes(batches[0])
        assert all(len(store.x) == 20 for store in batch.node_stores)
        assert all(store.edge_index.shape == (2, 25) for store in batch.edge_stores)
        assert (
            batch.graphs_mask.tolist()
            == batch.y.bool().tolist()
            == [i < len(pack) for i in range(4)]
        )
        assert_edges_join_their_own_kind(batch)
        alone = [logits(dataset[index]) for index in pack]
        torch.testing.assert_close(logits(batch)[papers(batch).nodes_mask], torch.cat(alone))
        pooled = global_mean_pool(logits(batch), papers(batch).batch, 4)[batch.graphs_mask]
        torch.testing.assert_close(pooled, torch.stack([rows.mean(0) for rows in alone]))
    for pack, following in pairwise(packs):
        assert collater(size, "skip")([dataset[i] for i in [*pack, following[0]]]) is None


@seeded
@given(datasets())
def test_an_exact_fit_is_all_real(dataset):
    joined = Batch.from_data_list(dataset)
    roomy = FixedSize.from_loader([joined])
    nodes, edge_counts = (
        {key: n - 1 for key, n in budget.items()} if isinstance(budget, dict) else budget - 1
        for budget in (roomy.nodes, roomy.edges)
    )
    batch = collater(FixedSize(nodes, edge_counts, len(dataset)))(dataset)
    assert all(
        mask.all() for s in batch.stores for name, mask in s.items() if name.endswith("mask")
    )
    assert torch.equal(logits(batch), logits(joined))
    assert_edges_join_their_own_kind(collater(roomy)(dataset))
    with pytest.raises(InputError, match="and one for padding"):  # never an edge out of range
        collater(replace(roomy, nodes=nodes))(dataset)


@seeded
@given(datasets(), st.integers(0, 15), st.integers(1, 30))
def test_seeds_survive_trimming(dataset, spare_nodes, edge_budget):
    for graph in dataset:
        papers(graph).batch_size = min(2, len(papers(graph).x))
    size = FixedSize(2 * len(dataset) + 1 + spare_nodes, edge_budget, len(dataset) + 1)
    before = [shapes(graph) for graph in dataset]
    batch = collater(size, "trim-both")(dataset)
    assert [shapes(graph) for graph in dataset] == before
    assert all(len(store.x) == size.nodes for store in batch.node_stores)
    assert_edges_join_their_own_kind(batch)
    for number, graph in enumerate(dataset):
        kept = papers(batch).x[papers(batch).batch == number]
        assert len(kept) >= papers(graph).batch_size
        assert torch.equal(kept, papers(graph).x[: len(kept)])


@pytest.mark.parametrize(
    ("oversize", "mended"),
    [("error", ""), ("trim-nodes", "nodes"), ("trim-edges", "edges"), ("trim-both", "nodes edges")],
)
def test_each_strategy_mends_only_its_own_excess(oversize, mended):
    graph = plain(8, 12)
    for level, size in {"nodes": FixedSize(5, 20), "edges": FixedSize(20, 5)}.items():
        assert collater(size, "skip")([graph]) is None
        if level not in mended:
            with pytest.raises(InputError, match=f"{level}.*; the budget is 5"):
                collater(size, oversize)([graph])
            continue
        batch = collater(size, oversize)([graph])
        kept = (graph.edge_index < 4).all(0) if level == "nodes" else torch.arange(5)
        assert torch.equal(batch.edge_index[:, batch.edges_mask], graph.edge_index[:, kept])
        assert torch.equal(batch.edge_attr[batch.edges_mask], graph.edge_attr[kept])


def test_the_packer_minds_each_types_budget_in_any_order():
    dataset = [typed(nodes, 3) for nodes in (1, 8, 2, 2, 3, 1, 2)]
    size = FixedSize({"paper": 6, "author": 100}, 100, graphs=9)
    with pytest.raises(InputError, match="graph 1 has 8 nodes of type 'paper'"):
        list(StreamPackingSampler(dataset, size))
    assert list(StreamPackingSampler(dataset, size, skip_oversize=True)) == [[0, 2, 3], [4, 5], [6]]
    shuffled = StreamPackingSampler(dataset, size, RandomSampler(dataset), skip_oversize=True)
    assert sorted(index for pack in shuffled for index in pack) == [0, 2, 3, 4, 5, 6]


@seeded
@given(datasets(), st.booleans())
def test_the_neighbour_loader_gives_each_seed_its_full_batch_answer(dataset, shuffle):
    data = dataset[0]
    seeds = torch.arange(len(papers(data).x)).flip(0)
    options = {"input_type": "paper" if isinstance(data, HeteroData) else None, "shuffle": shuffle}
    batches = list(FixedSizeNeighbourLoader(data, [99], seeds, batch_size=3, **options))
    positions = []
    for batch in batches:
        assert shapes(batch) == shapes(batches[0])
        count = papers(batch).batch_size
        assert (papers(batch).input_id[count:] == -1).all()
        positions += (mine := papers(batch).input_id[:count].tolist())
        assert torch.equal(papers(batch).n_id[:count], seeds[mine])
        torch.testing.assert_close(logits(batch)[:count], logits(data)[seeds[mine]])
    assert sorted(positions) == list(range(len(seeds)))


def test_the_neighbour_loader_trims_or_skips_but_keeps_its_seeds():
    data, options = plain(50, 500), {"batch_size": 5, "size": FixedSize(7, 9)}
    trimmed = FixedSizeNeighbourLoader(data, [5, 5], oversize="trim-both", **options)
    assert torch.equal(torch.cat([batch.x[: batch.batch_size] for batch in trimmed]), data.x)
    assert not list(FixedSizeNeighbourLoader(data, [5, 5], oversize="skip", **options))


def test_combined_micro_batches_split_back_into_themselves():
    batches = [collater(FixedSize(9, 13))([plain(nodes, 5)]) for nodes in (2, 7)]
    inputs = [(batch.x, *batch.edge_index) for batch in batches]
    for number, micro_batch in enumerate(inputs):
        torch.testing.assert_close(tuple(t.chunk(2)[number] for t in combine(inputs)), micro_batch)
    with pytest.raises(InputError, match="same shapes"):
        combine([inputs[0], (batches[1].x[1:], *batches[1].edge_index)])


@pytest.mark.parametrize("is_typed", [False, True])
def test_the_neighbour_loader_counts_seeds_in_graphs_that_were_joined(is_typed):
    ring = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 0]])
    parts = [Data(torch.arange(4.0)[:, None] + 4 * n, ring) for n in range(3)]
    names = {"node_type_names": ["a"], "edge_type_names": [("a", "to", "a")]}
    typed = [part.to_heterogeneous(**names) for part in parts]
    joined = Batch.from_data_list(typed if is_typed else parts)
    loader = FixedSizeNeighbourLoader(
        joined, [2], input_type="a" if is_typed else None, batch_size=5
    )
    stores = [batch["a"] if is_typed else batch for batch in loader]
    assert [int(x) for each in stores for x in each.x[: each.batch_size]] == list(range(12))


def test_the_neighbour_loader_does_not_take_a_mask_of_integers_for_ids():
    data = Data(torch.ones(5, 1), torch.tensor([[0], [1]]))
    with pytest.raises(InputError, match="give a mask as booleans"):
        FixedSizeNeighbourLoader(data, [2], torch.tensor([0, 0, 1, 1, 0]))
