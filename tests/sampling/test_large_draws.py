"""Fan-outs far beyond MLPerf's, and the ranking of rows by training seeds."""

import numpy as np

from rgat_bench.engine.loading import times_reached
from rgat_bench.graph.topology import Graph, Relation, compress
from rgat_bench.sampling import kernels
from rgat_bench.sampling.sampler import NeighbourSampler

HEARS = Relation("b", "hears", "a")


def floyd(degree, count, stream):
    picks = {}
    for slot, last in enumerate(range(degree - count, degree)):
        pick = kernels._random(stream, slot) % (last + 1)
        picks[last if pick in picks else pick] = None
    return list(picks)


def test_a_hub_draws_floyds_edges_at_any_fanout():
    """A search among the earlier picks would take minutes at the largest."""
    degree = 1_500_000
    edges = compress([(np.arange(degree), np.zeros(degree, int))], 1)
    for fanout in (5, 128, 129, 1_000_000):
        sampler = NeighbourSampler(Graph({"a": 1, "b": degree}, {HEARS: edges}), "a", (fanout,))
        _, drawn = sampler.draw(HEARS, np.zeros(1, np.int64), 0)
        assert drawn.tolist() == floyd(degree, fanout, kernels._random(sampler.stream(HEARS, 0), 0))


def test_rows_rank_by_how_often_training_seeds_reach_them():
    """Node 0 of b has the most edges, but only to nodes that are not for training."""
    ends = np.array([0, 0, 0, 1, 1, 2]), np.array([2, 3, 4, 0, 1, 1])
    adjacency = {HEARS: compress([ends], 5), HEARS.reversed(): compress([ends[::-1]], 3)}
    graph = Graph({"a": 5, "b": 3}, adjacency)
    reached = times_reached(NeighbourSampler(graph, "a", (9,)), np.array([0, 1]))
    assert (reached["a"].tolist(), reached["b"].tolist()) == ([1, 1, 0, 0, 0], [0, 2, 1])
    assert graph.most_read(1)["b"].tolist() == [0]
    chosen = graph.most_read(2, lambda: reached)
    assert (chosen["a"].tolist(), chosen["b"].tolist()) == ([0], [1])
