"""Recommendations are exact, and never come from embeddings that a change has outdated."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch_geometric import nn as pyg

from rgat_bench import InputError
from rgat_bench.engine.links.encoder import Encoder
from tests.links.models import (
    DECODERS,
    ITEMS,
    NODES,
    RATES,
    USERS,
    WIDTH,
    OnOneType,
    Recommender,
    allowed_scores,
    assert_best,
    assert_close,
    citations,
    dot,
    opened,
    own_scores,
    random_pairs,
    shop,
    with_new_user,
)


@pytest.mark.parametrize("decoder", ["dot", "perceptron", "of products"])
def test_the_best_targets_are_the_modules(decoder):
    data, model = shop(), Recommender(DECODERS[decoder])
    knows_all = torch.stack([torch.zeros(ITEMS).long(), torch.arange(ITEMS)])
    data[RATES].edge_index = torch.cat([data[RATES].edge_index, knows_all], 1)
    allowed = allowed_scores(model, data)
    some = torch.tensor([149, 3, 3, 70])
    with opened(model, data, max_batchsize=16) as predictor:
        assert predictor.backend == "fused"
        assert_best(
            predictor.recommend(None, 3, candidates=some), allowed_scores(model, data, some)
        )
        for k in (1, 10, ITEMS + 5):
            assert_best(predictor.recommend(range(USERS), k), allowed)
        assert predictor.recommend([0], 2)[0].tolist() == [[-1, -1]]
        assert_best(predictor.recommend([5, 5, 2], 4), allowed[[5, 5, 2]])
        everything = allowed_scores(model, data, include_known=True)
        assert_best(predictor.recommend(None, 7, include_known=True), everything)
        assert predictor.recommend([1], 2, candidates=[])[0].tolist() == [[-1, -1]]
        assert [each.shape for each in predictor.recommend([], 3)] == [(0, 3), (0, 3)]
        for k in (0, 1.5, True):
            with pytest.raises(InputError, match="whole number"):
                predictor.recommend([1], k)
        with pytest.raises(InputError, match="memory"):
            predictor.recommend([1], 10**13)


@pytest.mark.parametrize("decoder", ["dot", "perceptron", "distance"])
def test_ties_go_to_the_lower_number_and_nan_is_never_recommended(decoder):
    data, model = shop(), Recommender(DECODERS[decoder])
    for store in data.edge_stores:
        store.edge_index = torch.zeros(2, 1).long()
    data["item"].x[:] = data["item"].x[0].clone()
    data["item"].x[[2, 4]] = data["user"].x[7] = torch.nan
    with opened(model, data) as predictor:
        targets, scores = predictor.recommend([3, 7], 4, candidates=range(1, ITEMS))
        assert targets.tolist() == [[1, 3, 5, 6], [-1] * 4]
        assert scores[0].unique().isfinite().tolist() == [True]
        assert (scores[1] == -torch.inf).all()
        assert predictor.score([[3, 3], [2, 1]]).isnan().tolist() == [True, False]


ENCODERS = {
    "GCN": lambda: pyg.GCN(6, WIDTH, 2),
    "GraphSAGE": lambda: pyg.GraphSAGE(6, WIDTH, 2),
    "on subgraphs": lambda: pyg.EdgeCNN(6, WIDTH, 2),
    "on the whole graph": lambda: pyg.GraphSAGE(6, WIDTH, 2, norm="graph_norm"),
}


@pytest.mark.parametrize("encoder", ENCODERS)
def test_no_update_or_addition_leaves_an_outdated_embedding(encoder):
    data, model = citations(), OnOneType(dot, ENCODERS[encoder]())
    with opened(model, data, max_batchsize=32) as predictor:
        for _ in range(6):
            assert_best(predictor.recommend(None, NODES), allowed_scores(model, data))
            grown, rows, edges = (
                data.clone(),
                torch.randn(1, 6),
                random_pairs(NODES + 1, NODES + 1, 3),
            )
            grown.x = torch.cat([data.x, rows])
            grown.edge_index = torch.cat([data.edge_index, edges], 1)
            found = predictor.recommend(None, NODES, new_nodes=rows, new_edges=edges)
            assert_best(found, allowed_scores(model, grown))
            for node in torch.randint(NODES, (2, 1)):
                data.x[node] = torch.randn(1, 6)
                predictor.update(node, data.x[node])


def test_only_the_candidates_that_a_change_reaches_are_computed_again(monkeypatch):
    computed = []
    rows = Encoder.rows
    monkeypatch.setattr(Encoder, "rows", lambda *a: computed.append(a[1].tolist()) or rows(*a))
    data, model = shop(), Recommender()
    with opened(model, data) as predictor:
        predictor.recommend([0], 1, candidates=[4, 9])
        predictor.recommend([0], 1)
        predictor.recommend([0], 1)
        assert list(map(len, computed)) == [2, 1, ITEMS - 2, 1, 1]
        computed.clear()
        new, grown = with_new_user(data, [8, 3])
        assert_best(predictor.recommend([USERS], 5, **new), allowed_scores(model, grown)[USERS:])
        assert computed == [[3, 8], [USERS]]
        computed.clear()
        predictor.update([6], torch.ones(1, 6), node_type="user")
        predictor.recommend([0], 1)
        users, items = data[RATES].edge_index
        assert computed == [items[users == 6].unique().tolist(), [0]]


def test_callers_at_once_each_see_one_version_and_get_their_own_answer():
    data, model = shop(), Recommender()
    rows = [data["item"].x.clone(), torch.randn(ITEMS, 5)]
    versions = []
    for each in rows:
        data["item"].x = each
        versions.append(allowed_scores(model, data))
    pairs = (versions[0] > -torch.inf).nonzero().T

    def call(seed):
        rng = np.random.default_rng(seed)
        if not seed % 10:
            return predictor.update(range(ITEMS), rows[seed // 10 % 2], node_type="item")
        if seed % 3:
            ids, k = rng.integers(USERS, size=rng.choice([1, 50])), int(rng.integers(1, 4))
            found, expected = (
                predictor.recommend(ids, k)[1],
                [v[ids].topk(k).values for v in versions],
            )
        else:
            some = pairs[:, rng.integers(pairs.shape[1], size=rng.choice([1, 50]))]
            found, expected = predictor.score(some), [v[tuple(some)] for v in versions]
        assert any(torch.allclose(found, each, atol=1e-4) for each in expected)
        return None

    with opened(model, data, max_batchsize=32) as predictor, ThreadPoolExecutor(8) as threads:
        list(threads.map(call, range(600)))


@pytest.mark.parametrize(
    "name_of", [lambda n: 1000 - 3 * n, lambda n: f"é{n}"], ids=["int", "text"]
)
def test_a_predictor_takes_and_gives_the_users_own_ids(name_of):
    data, model = shop(), Recommender()
    for store in data.node_stores:
        store.key = list(map(name_of, range(store.num_nodes)))
    new, grown = with_new_user(data, [1, 2])
    named = {
        relation: [list(map(name_of, row)) for row in edges.tolist()]
        for relation, edges in new["new_edges"].items()
    }
    with opened(model, data, id_attribute="key") as predictor:
        pairs = [[name_of(3)], [name_of(5)]]
        assert_close(predictor.score(pairs), own_scores(model, data, torch.tensor([[3], [5]])))
        targets, _ = predictor.recommend(
            [name_of(USERS)],
            3,
            candidates=list(map(name_of, [1, 5, 6])),
            **new | {"new_edges": named, "new_ids": [name_of(USERS)]},
        )
        best = 5 + allowed_scores(model, grown)[USERS, 5:7].argsort(descending=True)
        unfilled = None if isinstance(name_of(0), str) else -1
        assert targets.tolist() == [[*map(name_of, best.tolist()), unfilled]]
        predictor.update([name_of(3)], torch.ones(1, 6))
        data["user"].x[3] = 1
        z = model.encoder(data.x_dict, data.edge_index_dict)["user"].detach()
        assert_close(predictor.predict([name_of(3)]), z[[3]])
        with pytest.raises(InputError, match="and no item has that"):
            predictor.score([[name_of(3)], [name_of(ITEMS)]])
