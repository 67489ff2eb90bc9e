from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from scipy.stats import chisquare

from rgat_bench.graph.topology import Adjacency, Graph, Relation, compress
from rgat_bench.sampling.registry import find_sampler
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import join
from tests.support import cases, every_sampler, medium_case, with_sampler

HEARS = Relation("b", "hears", "a")


def star(targets, degree):
    """Every target hears from the same `degree` sources."""
    ends = np.tile(np.arange(degree), targets), np.repeat(np.arange(targets), degree)
    return Graph({"a": targets, "b": degree}, {HEARS: compress([ends], targets)})


def heard(subgraph, relation, target):
    offsets, sources = subgraph.edges[relation]
    return subgraph.nodes[relation.source][sources[offsets[target] : offsets[target + 1]]].tolist()


@pytest.mark.parametrize("varying", ["node", "seed"])
def test_every_subset_of_edges_is_equally_likely(varying):
    draws = 7_000
    if varying == "node":
        subgraph = NeighbourSampler(star(draws, 7), "a", (3,)).sample(np.arange(draws))
        drawn = [heard(subgraph, HEARS, target) for target in range(draws)]
    else:
        graph = star(1, 7)
        samplers = (NeighbourSampler(graph, "a", (3,), seed=seed) for seed in range(draws))
        drawn = [heard(sampler.sample([0]), HEARS, 0) for sampler in samplers]
    counts = Counter(tuple(sorted(edges)) for edges in drawn)
    assert set(counts) == set(combinations(range(7), 3))  # so never with replacement
    assert chisquare(list(counts.values())).pvalue > 0.001


@every_sampler
def test_every_edge_of_a_hub_is_equally_likely(name):
    subgraph = find_sampler(name)(star(4_000, 500), "a", (15,)).sample(np.arange(4_000))
    ids = subgraph.nodes["b"][subgraph.edges[HEARS].sources]
    assert chisquare(np.bincount(ids, minlength=500)).pvalue > 0.001


@every_sampler
@given(cases())
def test_each_node_draws_once_by_the_hop_that_first_reached_it(name, case):
    sampler = with_sampler(case.workload, name).sampler
    subgraph = sampler.sample(case.seeds)
    assert subgraph.nodes["a"][: len(case.seeds)].tolist() == case.seeds.tolist()
    for relation, (offsets, sources) in sampler.graph.adjacency.items():
        reached = subgraph.reached[relation.target]
        assert len(subgraph.edges[relation].offsets) == reached[-2] + 1
        for target, node in enumerate(subgraph.nodes[relation.target][: reached[-2]]):
            hop = int(np.searchsorted(reached, target, side="right"))
            stored = Counter(sources[offsets[node] : offsets[node + 1]].tolist())
            drawn = Counter(heard(subgraph, relation, target))
            assert drawn <= stored
            assert drawn.total() == min(sampler.fanouts[hop], stored.total())
        for hops in range(len(sampler.fanouts)):
            within = subgraph.edges_within(relation, hops).sources
            assert (within < subgraph.reached[relation.source][hops + 1]).all()


@given(cases())
def test_shared_nodes_are_distinct_and_disjoint_ones_add_up(case):
    sampler, seeds = case.workload.sampler, case.seeds
    subgraph = sampler.sample(seeds)
    for name, ids in subgraph.nodes.items():
        if sampler.disjoint:
            alone = np.concatenate([sampler.sample([seed]).nodes[name] for seed in seeds])
            assert sorted(ids) == sorted(alone)
        else:
            repeats = len(seeds) - len(set(seeds)) if name == "a" else 0
            assert len(set(ids)) == len(ids) - repeats


@given(cases())
def test_joining_each_seeds_subgraph_gives_the_disjoint_one(case):
    sampler = with_sampler(case.workload, "builtin", disjoint=True).sampler
    whole, joined = sampler.sample(case.seeds), join([sampler.sample([s]) for s in case.seeds])
    assert whole.reached == joined.reached
    for relation, (offsets, _) in whole.edges.items():
        edges = [
            sorted(
                (g.nodes[relation.target][v], sorted(heard(g, relation, v)))
                for v in range(len(offsets) - 1)
            )
            for g in (whole, joined)
        ]
        assert edges[0] == edges[1]


def test_the_seed_alone_decides_the_sample():
    workload, seeds = medium_case()
    graph = workload.sampler.graph
    first, again, other = (
        NeighbourSampler(graph, "a", (4, 2), seed=seed).sample(seeds).nodes["b"].tolist()
        for seed in (1, 1, 2)
    )
    assert first == again != other


@every_sampler
def test_nothing_is_allocated_by_the_size_of_the_graph(name):
    """A table over 2^31 - 1 nodes for each of 4,000 seeds could not be allocated."""
    last = 2**31 - 2
    adjacency = Adjacency(np.array([0, 2]), np.array([5, last], np.int32))
    graph = Graph({"a": 1, "b": last + 1}, {HEARS: adjacency})
    subgraph = find_sampler(name)(graph, "a", (2,), disjoint=True).sample(np.zeros(4_000, int))
    assert sorted(subgraph.nodes["b"]) == [5] * 4_000 + [last] * 4_000


@given(cases())
def test_a_sampled_edge_names_its_own_place_in_the_graph(case):
    sampler = case.workload.sampler
    subgraph = sampler.sample(case.seeds)
    for relation, (offsets, sources) in sampler.graph.adjacency.items():
        places, (u, v) = (
            sampler.edge_places(subgraph, relation),
            subgraph.edges[relation].edge_index(),
        )
        assert (sources[places] == subgraph.nodes[relation.source][u]).all()
        assert (
            offsets.searchsorted(places, "right") - 1 == subgraph.nodes[relation.target][v]
        ).all()
        assert len(set(zip(v, places, strict=True))) == len(places)  # parallel edges differ
