from functools import partial

import numpy as np
import pytest
import torch

from rgat_bench.engine.sharding import Shard
from rgat_bench.graph.features import DTYPES
from tests.support import medium_case


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "int8", "fp8"])
@pytest.mark.parametrize("hot_share", [0, 0.2])
def test_a_batch_gets_its_rows_in_one_request_to_each_other_shard(dtype, hot_share, monkeypatch):
    monkeypatch.setattr("rgat_bench.engine.sharding._PIECE_BYTES", 500)  # many to an answer
    workload, seeds = medium_case(disjoint=True, max_batchsize=16)
    graph, requests = workload.sampler.graph, []
    features = {name: table.converted(DTYPES[dtype]) for name, table in workload.features.items()}

    def ask(number, ids):
        requests.append(number)
        return shards[number].rows(ids)

    asks = [partial(ask, number) for number in range(3)]
    shards = [Shard(graph, features, n, asks, hot_share, graph.node_counts) for n in range(3)]
    whole = sum(table.bytes for table in features.values())
    assert sum(shard.held_bytes for shard in shards) == pytest.approx((1 + 2 * hot_share) * whole)

    batches = [workload.sampler.sample(seeds + slot).nodes for slot in range(2)]
    places = [shards[1].fetch(nodes, slot) for slot, nodes in enumerate(batches)]
    assert requests == [0, 2, 0, 2]
    for nodes, rows in zip(batches, places, strict=True):
        for name, table in shards[1].tables.items():
            expected = features[name].read(torch.from_numpy(nodes[name]))
            assert torch.equal(table.read(torch.from_numpy(rows[name])), expected)


def test_the_most_read_nodes_are_those_of_highest_degree():
    graph = medium_case().workload.sampler.graph
    degrees = {name: np.zeros(count) for name, count in graph.node_counts.items()}
    for relation, adjacency in graph.adjacency.items():
        np.add.at(degrees[relation.target], adjacency.edge_index()[1], 1)
    chosen = np.hstack([degrees[name][ids] for name, ids in graph.most_read(50).items()])
    assert sorted(chosen) == sorted(np.hstack(list(degrees.values())))[-50:]
