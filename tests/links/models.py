"""Models of links as users write them, and their answers by plain PyG."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric import nn as pyg
from torch_geometric.data import Data, HeteroData

from rgat_bench import Predictor

RATES, RATED_BY = ("user", "rates", "item"), ("item", "rev_rates", "user")
USERS, ITEMS, NODES, WIDTH = 40, 150, 90, 8


def opened(model, data, **options):
    return Predictor(dataset=data, model=model, device="cpu", **options)


def random_pairs(sources, targets, count):
    return torch.stack([torch.randint(sources, (count,)), torch.randint(targets, (count,))])


def shop(seed=0):
    torch.manual_seed(seed)
    data = HeteroData()
    data["user"].x, data["item"].x = torch.randn(USERS, 6), torch.randn(ITEMS, 5)
    data[RATES].edge_index = random_pairs(USERS, ITEMS, 200)
    data[RATED_BY].edge_index = data[RATES].edge_index.flip(0)
    data[RATES].edge_label_index = random_pairs(USERS, ITEMS, 120)
    data[RATES].edge_label = torch.randint(2, (120,)).float()
    return data


def citations(seed=0):
    torch.manual_seed(seed)
    data = Data(x=torch.randn(NODES, 6), edge_index=random_pairs(NODES, NODES, 140))
    data.edge_label_index = random_pairs(NODES, NODES, 110)
    data.edge_label = torch.randint(2, (110,)).float()
    return data


class Decoding(nn.Module):
    """Has parts for any decoder that a test writes as a function of itself and two rows."""

    def __init__(self, decode):
        super().__init__()
        self.decode_rows = decode
        self.hidden, self.deeper = nn.Linear(2 * WIDTH, 12), nn.Linear(12, 12)
        self.last, self.several = nn.Linear(12, 1), nn.Linear(12, 3)
        self.norm, self.bilinear = nn.BatchNorm1d(12), nn.Bilinear(WIDTH, WIDTH, 1)
        self.scale = nn.Parameter(torch.randn(WIDTH))
        self.norm.running_mean.normal_()

    def joined(self, sources, targets):
        return self.hidden(torch.cat([sources, targets], -1))


DOT_PRODUCTS = {
    "dot": lambda m, u, v: (u * v).sum(-1),
    "sigmoid": lambda m, u, v: (u * v).sum(1, keepdim=True).sigmoid(),
    "cosine": lambda m, u, v: F.cosine_similarity(u, v),
    "DistMult": lambda m, u, v: torch.sum(u * m.scale * v, dim=1) / 2 + u[:, 0] - v[:, 1],
    "attract and repel": lambda m, u, v: (
        (u[:, :4] * v[:, :4]).sum(1) - (u[:, 4:] * v[:, 4:]).sum(1)
    ),
    "bilinear": lambda m, u, v: m.bilinear(u, v),
    "einsum": lambda m, u, v: torch.einsum("nd,nd->n", u, v),
    "bmm": lambda m, u, v: (u.view(len(u), 1, -1) @ v.view(len(v), -1, 1)).view(-1),
}
PERCEPTRONS = {
    "perceptron": lambda m, u, v: m.last(m.joined(u, v).relu()).view(-1),
    "in place": lambda m, u, v: m.last(m.norm(m.joined(u, v)).relu_()).squeeze(-1).sigmoid(),
}
OTHER_DECODERS = {
    "deep": lambda m, u, v: m.last(m.deeper(F.gelu(m.joined(u, v))).relu()),
    "of products": lambda m, u, v: m.last(m.joined(u * v, u * v).relu()),
    "distance": lambda m, u, v: -(u - v).norm(dim=1),
    "clamped": lambda m, u, v: (u * v).sum(-1).clamp(max=0.2),
    "skipping": lambda m, u, v: m.last(m.joined(u, v).relu()).view(-1) + (u * v).sum(-1),
}
DECODERS = DOT_PRODUCTS | PERCEPTRONS | OTHER_DECODERS


class Recommender(Decoding):
    def __init__(self, decode=DECODERS["dot"]):
        super().__init__(decode)
        data = shop()
        self.encoder = pyg.to_hetero(pyg.GraphSAGE((-1, -1), WIDTH, 2), data.metadata())
        self.encoder(data.x_dict, data.edge_index_dict)
        self.eval()

    def forward(self, x_dict, edge_index_dict, edge_label_index):
        z = self.encoder(x_dict, edge_index_dict)
        row, column = edge_label_index
        return self.decode_rows(self, z["user"][row], z["item"][column])


class OnOneType(nn.Module):
    """Takes its decoder as a function of the embeddings, the pairs and the edges."""

    def __init__(self, decode, encoder=None):
        super().__init__()
        self.encoder, self.decode_pairs = encoder or pyg.GCN(6, WIDTH, 2), decode

    def forward(self, x, edge_index, edge_label_index):
        return self.decode_pairs(self.encoder(x, edge_index), edge_label_index, edge_index)


def dot(z, pairs, edge_index=None):
    return (z[pairs[0]] * z[pairs[1]]).sum(-1)


@torch.no_grad()
def own_scores(model, data, pairs):
    model = copy.deepcopy(model).eval()
    if isinstance(model, pyg.GAE):
        return model.decode(model.encode(data.x, data.edge_index), pairs)
    if isinstance(model, pyg.LightGCN):
        return model(data.edge_index, pairs)
    if isinstance(data, HeteroData):
        scores = model(data.x_dict, data.edge_index_dict, pairs)
    else:
        scores = model(data.x, data.edge_index, pairs)
    return scores.view(len(scores), -1).squeeze(1)


def own_matrix(model, data):
    """Has every source's score for every target."""
    counts = [store.num_nodes for store in data.node_stores]
    every = torch.cartesian_prod(torch.arange(counts[0]), torch.arange(counts[-1])).T
    return own_scores(model, data, every).view(counts[0], counts[-1])


def allowed_scores(model, data, candidates=None, include_known=False):
    """Has -inf for what may not be recommended."""
    scores = own_matrix(model, data)
    scores[scores.isnan()] = -torch.inf
    if not include_known:
        scores[tuple(data.edge_stores[0].edge_index)] = -torch.inf
        if isinstance(data, Data):
            scores.fill_diagonal_(-torch.inf)
    if candidates is not None:
        scores[:, ~torch.isin(torch.arange(scores.shape[1]), candidates)] = -torch.inf
    return scores


def assert_close(found, expected):
    largest = float(expected[expected.isfinite()].abs().max()) if expected.isfinite().any() else 0
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * largest, equal_nan=True)


def assert_best(found, allowed):
    """Targets whose scores are within rounding may change places."""
    targets, scores = found
    assert (targets.dtype, scores.dtype) == (torch.int64, torch.float32)
    padded = F.pad(allowed, (0, targets.shape[1]), value=-torch.inf)
    expected = padded.topk(targets.shape[1]).values
    assert_close(scores, expected)
    assert_close(padded[torch.arange(len(padded))[:, None], targets], expected)
    assert torch.equal(targets < 0, expected == -torch.inf)
    is_tied = (scores[:, 1:] == scores[:, :-1]) & (targets[:, 1:] >= 0)
    assert (scores[:, 1:] <= scores[:, :-1]).all()
    assert (targets[:, 1:] > targets[:, :-1])[is_tied].all()


def with_new_user(data, items, row=None):
    """Returns the keywords of one call, and the graph that they stand for."""
    row = torch.randn(1, 6) if row is None else row
    edges = torch.stack([torch.full((len(items),), USERS), torch.tensor(items)])
    grown = data.clone()
    grown["user"].x = torch.cat([data["user"].x, row])
    added = {RATES: edges, RATED_BY: edges.flip(0)}
    for relation, new in added.items():
        grown[relation].edge_index = torch.cat([data[relation].edge_index, new], 1)
    return {"new_nodes": row, "new_edges": added}, grown
