import pytest
import torch

from tests.support import medium_case, with_sampler


@pytest.mark.dgl
def test_graphbolt_loads_features_under_the_fetcher_of_dgl_2_4(monkeypatch):
    """From 2.4 on, the fetcher asks each feature for its asynchronous stages, and reads a feature
    that has none as 2.3 does. This adds that question to an older fetcher.
    """
    workload, seeds = medium_case()
    sampler = with_sampler(workload, "graphbolt").sampler
    from dgl.graphbolt import FeatureFetcher

    start, stages = FeatureFetcher.__init__, []

    def asking(fetcher, pipeline, store, keys):
        for name in keys:
            feature = store._features["node", name, "rows"]
            stages.extend(feature.read_async_num_stages(torch.device(d)) for d in ("cpu", "cuda"))
        start(fetcher, pipeline, store, keys)

    monkeypatch.setattr(FeatureFetcher, "__init__", asking)
    batches = list(sampler.load(seeds, 3, workload.features, "cpu"))
    assert set(stages) == {0}
    assert len(batches) == 3
    for subgraph, features in batches:
        for name, ids in subgraph.nodes.items():
            assert torch.equal(features[name].rows, workload.features[name].rows[ids])
