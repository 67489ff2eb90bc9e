"""A pair's score is what the module's own call gives for it, however the module is written."""

import pytest
import torch
from torch import nn
from torch_geometric import nn as pyg

from rgat_bench import InputError
from tests.links.models import (
    ITEMS,
    NODES,
    RATED_BY,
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


@pytest.mark.parametrize("backend", ["fused", "pyg"])
def test_scores_are_the_modules_for_few_many_repeated_and_no_pairs(backend):
    data, model = shop(), Recommender()
    pairs = random_pairs(USERS, ITEMS, 3000)  # many repeat
    with opened(model, data, backend=backend, max_batchsize=64) as predictor:
        for count in (1, 50, 3000):
            assert_close(predictor.score(pairs[:, :count]), own_scores(model, data, pairs)[:count])
        assert predictor.score([[], []]).shape == (0,)
        assert predictor.score([[3, 3], [4, 4]]).unique().numel() == 1
        new, grown = with_new_user(data, [1, 2, 3])
        pairs = torch.tensor([[USERS, 0, USERS], [7, 1, 2]])
        assert_close(predictor.score(pairs, **new), own_scores(model, grown, pairs))
        for bad, cause in [
            ([[0], [ITEMS]], f"item {ITEMS}, outside"),
            ([[-1], [0]], "user -1, outside"),
            ([[0, 1], [0, 1], [0, 1]], r"shape \[2, n\]"),
            ([[0.5], [1]], "id for each user, not 0.5"),
            (3, "sources above"),
        ]:
            with pytest.raises(InputError, match=cause):
                predictor.score(bad)


def test_a_decoder_with_several_outputs_scores_and_does_not_recommend():
    data, model = shop(), Recommender(lambda m, u, v: m.several(m.joined(u, v).relu()))
    pairs = data[RATES].edge_label_index
    with opened(model, data) as predictor:
        assert predictor.backend == "fused"
        assert_close(predictor.score(pairs), own_scores(model, data, pairs))
        with pytest.raises(InputError, match="one score for each pair, and the model gives 3"):
            predictor.recommend([0], 2)


SPLIT = {
    "both rows at once": lambda z, pairs, _: z[pairs].prod(0).sum(-1),
    "transposed": lambda z, pairs, _: z[pairs.t()].prod(1).sum(-1),
    "index_select": lambda z, p, _: (z.index_select(0, p[0]) * z.index_select(0, p[1, :])).sum(1),
    "a table for each end": lambda z, p, _: (z[:, :4][p[0]] * z[:, 4:][p[1]]).sum(1),
    "a bias for each node": lambda z, p, _: dot(z, p) + z[:, 0][p[1]],
    "a tuple": lambda z, pairs, _: (dot(z, pairs), z)[0].reshape(pairs.size(1), -1),
}
NOT_SPLIT = {
    "a matrix of all pairs": lambda z, p, _: (z @ z.T)[p[0], p[1]],
    "the graph's mean": lambda z, p, _: ((z[p[0]] - 1e-3 * z.mean(0)) * z[p[1]]).sum(1),
    "the number of nodes": lambda z, p, _: dot(z, p) + 1e-6 * len(z),
    "the pairs' numbers": lambda z, p, _: dot(z, p) + (p[0] == p[1]),
    "degrees": lambda z, p, edges: dot(z, p) + edges[1].bincount(minlength=len(z))[p[0]],
}


@pytest.mark.parametrize(
    "name",
    [
        *list(SPLIT)[:1],
        *list(NOT_SPLIT)[:2],
        *(pytest.param(n, marks=pytest.mark.slow) for n in [*SPLIT][1:] + [*NOT_SPLIT][2:]),
    ],
)
def test_a_module_is_split_only_if_its_decoder_reads_just_two_rows(name):
    data, model = citations(), OnOneType((SPLIT | NOT_SPLIT)[name])
    pairs = random_pairs(NODES, NODES, 2000)
    with opened(model, data) as predictor:
        assert predictor.backend == ("fused" if name in SPLIT else "pyg")
        assert name in SPLIT or "cannot be split" in predictor.plan_reason
        assert_close(predictor.score(pairs), own_scores(model, data, pairs))
        assert_best(predictor.recommend(None, 4), allowed_scores(model, data))
        data.x[:30] = torch.randn(30, 6)
        predictor.update(range(30), data.x[:30])
        new = torch.tensor([[0, 5], [5, 0]])
        data.edge_index = torch.cat([data.edge_index, new], 1)
        assert_close(predictor.score(pairs, new_edges=new), own_scores(model, data, pairs))
        assert_best(predictor.recommend(None, 4, new_edges=new), allowed_scores(model, data))
        if name in NOT_SPLIT:
            with pytest.raises(InputError, match="no outputs for nodes"):
                predictor.predict([0])


def test_pairs_that_affect_each_other_are_scored_in_one_call():
    data, model = citations(), OnOneType(lambda z, p, _: dot(z, p).softmax(0))
    pairs = random_pairs(NODES, NODES, 500)
    with opened(model, data, max_batchsize=16) as predictor:
        assert_close(predictor.score(pairs), own_scores(model, data, pairs))
    with pytest.raises(InputError, match=r"cannot be split.*leave out .fanouts"):
        opened(model, data, fanouts=[1, 1])


class Variational(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.deviation = pyg.GCNConv(6, WIDTH), pyg.GCNConv(6, WIDTH)

    def forward(self, x, edge_index):
        return self.mean(x, edge_index), self.deviation(x, edge_index)


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.GAE(pyg.GCN(6, WIDTH, 2)),
        pytest.param(lambda: pyg.VGAE(Variational()), marks=pytest.mark.slow),
        lambda: pyg.LightGCN(NODES, WIDTH, 2),
    ],
    ids=["GAE", "VGAE", "LightGCN"],
)
def test_pygs_own_models_need_no_option(make):
    data, model = citations(), make()
    items = torch.arange(30, NODES)
    with opened(model, data) as predictor:
        assert predictor.backend == "fused"
        pairs = data.edge_label_index
        assert_close(predictor.score(pairs), own_scores(model, data, pairs))
        found = predictor.recommend(range(30), 5, candidates=items)
        assert_best(found, allowed_scores(model, data, items)[:30])
        if isinstance(model, pyg.LightGCN):
            with pytest.raises(InputError, match=r"learned a row .* embedding\.weight"):
                predictor.recommend([NODES], 5, new_nodes=torch.zeros(1, 6))


class Classifier(nn.Module):
    """Its `forward` gives classes, and its links come from the layer below."""

    def __init__(self):
        super().__init__()
        self.body, self.head = pyg.GraphSAGE(6, WIDTH, 2), nn.Linear(WIDTH, 3)

    def forward(self, x, edge_index):
        return self.head(self.encode(x, edge_index))

    def encode(self, x, edge_index):
        return self.body(x, edge_index)

    def decode(self, z, edge_label_index):
        return dot(z, edge_label_index)


@torch.no_grad()
def test_predict_is_unchanged_by_a_modules_links():
    data, model = citations(), Classifier()
    with opened(model, data) as predictor:
        for _ in range(2):
            assert_close(predictor.predict(), model(data.x, data.edge_index))
            z = model.encode(data.x, data.edge_index)
            assert_close(predictor.score(data.edge_label_index), dot(z, data.edge_label_index))
            data.x[:9] += 1
            predictor.update(range(9), data.x[:9])


class ReadsTheGraph(nn.Module):
    """Has an embedding for each user, as in PyG's tutorial."""

    def __init__(self, data):
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, WIDTH), nn.Linear(5, WIDTH)
        self.encoder = pyg.to_hetero(pyg.GraphSAGE(WIDTH, WIDTH, 2), data.metadata())

    def forward(self, data):
        x = {"user": self.users(data["user"].node_id), "item": self.items(data["item"].x)}
        z = self.encoder(x, data.edge_index_dict)
        pairs = data[RATES].edge_label_index
        return (z["user"][pairs[0]] * z["item"][pairs[1]]).sum(-1)


@torch.no_grad()
def test_a_module_may_read_its_pairs_from_the_graph():
    data = shop()
    data["user"].node_id = torch.arange(USERS)
    model = ReadsTheGraph(data)
    with opened(model, data) as predictor:
        assert predictor.backend == "fused"
        assert_close(predictor.score(data[RATES].edge_label_index), model(data))


class WithAHead(nn.Module):
    def __init__(self, data):
        super().__init__()
        self.body = pyg.to_hetero(pyg.GraphSAGE((-1, -1), WIDTH, 2), data.metadata())
        self.head = nn.Bilinear(WIDTH, WIDTH, 1)

    def forward(self, x_dict, edge_index_dict):
        return self.body(x_dict, edge_index_dict)


@pytest.mark.parametrize("decoder", ["dot", "cosine", "head"])
@torch.no_grad()
def test_an_encoder_alone_takes_a_decoder_and_any_relation(decoder):
    data = shop()
    z = (model := WithAHead(data))(data.x_dict, data.edge_index_dict)
    items, users = pairs = random_pairs(ITEMS, USERS, 50)
    rows = z["item"][items], z["user"][users]
    expected = {
        "dot": (rows[0] * rows[1]).sum(1),
        "cosine": torch.cosine_similarity(*rows),
        "head": model.head(*rows)[:, 0],
    }
    with opened(model, data, decoder=decoder, link=RATED_BY) as predictor:
        assert_close(predictor.score(pairs), expected[decoder])
        assert_close(predictor.predict(node_type="user"), z["user"])


def test_what_cannot_be_decided_is_refused_by_name():
    data = shop()
    model = WithAHead(data)
    model(data.x_dict, data.edge_index_dict)
    with (
        opened(model, data, node_type="user") as predictor,
        pytest.raises(InputError, match="give `decoder`"),
    ):
        predictor.score([[0], [0]])
    with pytest.raises(InputError, match="no 'tail'; it has body, head"):
        opened(model, data, decoder="tail")
    with pytest.raises(InputError, match="no relation buys, only user,rates,item"):
        opened(model, data, decoder="dot", link="buys")
    del data[RATES].edge_label_index
    with opened(model, data, decoder="dot") as predictor:  # its mirror is no rival
        assert predictor.score([[USERS - 1], [ITEMS - 1]]).shape == (1,)
    data["user", "follows", "user"].edge_index = random_pairs(USERS, USERS, 9)
    with pytest.raises(InputError, match="choose the relation"):
        opened(model, data, decoder="dot")
