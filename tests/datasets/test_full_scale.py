"""IGBH-full's magnitudes, on sparse files that take no space."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.format import open_memmap
from numpy.testing import assert_allclose

from rgat_bench import Workload
from rgat_bench.backends.registry import find_backend
from rgat_bench.datasets.igbh.layout import CITES, NODE_TYPES
from rgat_bench.datasets.igbh.sources import feature_files
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.stores.arrays import map_adjacency
from rgat_bench.graph.topology import Adjacency, Graph
from rgat_bench.models.base import Shape
from rgat_bench.sampling.sampler import NeighbourSampler
from tests.support import expected_logits, logits_of, model_for, sparse_file

PAPERS = 269_346_174
FIRST_EDGE = 2**32 + 5
LAST_FOUR = np.arange(PAPERS - 4, PAPERS)
CITED_BY = Adjacency(np.array([0, 2, 3, 6, 7]), np.array([1, 3, 2, 0, 1, 3, 0], np.int32))


@pytest.fixture
def full_size():
    """The graph and features, of which only the last four papers are filled in."""
    for node_type in NODE_TYPES:
        sparse_file(
            Path(node_type, "node_feat.npy"), 4096 * (PAPERS if node_type == "paper" else 1)
        )
    rows = np.random.default_rng(0).standard_normal((4, 1024), np.float32)
    np.memmap("paper/node_feat.npy", np.float32, "r+", 4096 * (PAPERS - 4), (4, 1024))[:] = rows
    open_memmap("offsets.npy", "w+", np.int64, (PAPERS + 1,))[-5:] = FIRST_EDGE + CITED_BY.offsets
    open_memmap("sources.npy", "w+", np.int32, (FIRST_EDGE + 7,))[-7:] = LAST_FOUR[CITED_BY.sources]
    table = FeatureTable.over(feature_files(Path(), None)["paper"].values)
    assert table.bytes > 1.1e12
    return Graph({"paper": PAPERS}, {CITES: map_adjacency(Path(), PAPERS)}), table, rows


@pytest.mark.parametrize("backend", ["fused", "pyg"])
@pytest.mark.parametrize("reads_ahead", [False, True])
def test_the_last_papers_get_the_answers_of_a_graph_of_four(full_size, backend, reads_ahead):
    graph, table, rows = full_size
    small = Workload(
        sampler=NeighbourSampler(Graph({"paper": 4}, {CITES: CITED_BY}), "paper"),
        features={"paper": FeatureTable.over(rows)},
        model=model_for(graph, Shape(1024, 5, 16, 4, 3)),
    )
    features = {"paper": table.on_disk() if reads_ahead else table}
    full = replace(small, sampler=NeighbourSampler(graph, "paper"), features=features)
    logits = logits_of(find_backend(backend)(full), LAST_FOUR)
    assert_allclose(logits, expected_logits(small, np.arange(4)), atol=1e-4)


def test_edges_are_drawn_at_offsets_and_degrees_past_two_to_the_32():
    open_memmap("sources.npy", "w+", np.int32, (FIRST_EDGE + 20,))[-20:] = np.arange(2, 22)
    np.save("offsets.npy", [0, FIRST_EDGE, *[FIRST_EDGE + 20] * 21])
    sampler = NeighbourSampler(
        Graph({"paper": 22}, {CITES: map_adjacency(Path(), 22)}), "paper", (15,)
    )
    subgraph = sampler.sample(np.array([0, 1]))
    drawn = subgraph.nodes["paper"][subgraph.edges[CITES].sources]
    assert drawn[:15].tolist() == [0] * 15
    assert len(set(drawn[15:]) & set(range(2, 22))) == 15
