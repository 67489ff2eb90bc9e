"""Graphs with times, modules for them, and their answers by plain PyG."""

import copy

import torch
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.data import Data, HeteroData

NODES, LAST_TIME = 60, 40
BUYS, BOUGHT = ("user", "buys", "item"), ("item", "rev_buys", "user")


def times(count, is_distinct=False):
    return torch.randperm(count) if is_distinct else torch.randint(LAST_TIME, (count,))


def one_type(on, seed=0, is_distinct=False):
    torch.manual_seed(seed)
    edges = torch.randint(NODES, (2, 400)).unique(dim=1)
    edges = edges[:, torch.randperm(edges.shape[1])]
    data = Data(x=torch.randn(NODES, 6), edge_index=edges)
    data.when = times(NODES if on == "nodes" else data.num_edges, is_distinct)
    return data


def two_types(on, seed=0, is_distinct=False):
    """Users have no times, and nor has one relation."""
    torch.manual_seed(seed)
    data = HeteroData()
    data["user"].x, data["item"].x = torch.randn(NODES, 6), torch.randn(NODES + 9, 4)
    data[BUYS].edge_index = torch.randint(NODES, (2, 300)).unique(dim=1)
    data[BOUGHT].edge_index = data[BUYS].edge_index.flip(0)
    data["item", "like", "item"].edge_index = torch.randint(NODES + 9, (2, 90)).unique(dim=1)
    if on == "nodes":
        data["item"].when = times(NODES + 9, is_distinct)
    else:
        data[BUYS].when = data[BOUGHT].when = times(data[BUYS].num_edges, is_distinct)
    data["user"].y = torch.randint(3, (NODES,))
    return data


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = pyg.GCNConv(6, 8), pyg.GCNConv(8, 3)

    def forward(self, x, edge_index, edge_weight):
        return self.second(self.first(x, edge_index, edge_weight).relu(), edge_index, edge_weight)


class Centred(nn.Module):
    """Is not local."""

    def __init__(self):
        super().__init__()
        self.layers = pyg.GCN(6, 8, 2, 3)

    def forward(self, x, edge_index):
        return self.layers(x - x.mean(0), edge_index)


class AsRelBenchWrites(nn.Module):
    def __init__(self, data):
        super().__init__()
        self.encoders = nn.ModuleDict({t: nn.Linear(x.shape[1], 8) for t, x in data.x_dict.items()})
        self.ages, self.shallow = nn.Linear(1, 8), nn.Embedding(NODES, 8)
        self.gnn = pyg.to_hetero(pyg.GraphSAGE(8, 8, 2, 3), data.metadata())

    def forward(self, batch, entity_table):
        seed_time = batch[entity_table].seed_time
        x = {name: self.encoders[name](rows) for name, rows in batch.x_dict.items()}
        for name, when in batch.when_dict.items():
            x[name] = x[name] + self.ages((seed_time[batch.batch_dict[name]] - when)[:, None] / 10)
        x["user"] = x["user"] + self.shallow(batch["user"].n_id)
        return self.gnn(x, batch.edge_index_dict)[entity_table][: batch[entity_table].batch_size]


MODULES = {
    "sage": lambda: pyg.GraphSAGE(6, 8, 2, 3),
    "gcn": lambda: pyg.GCN(6, 8, 2, 3),
    "gat": lambda: pyg.GAT(6, 8, 2, 3, heads=2),
    "weighted": Weighted,
    "centred": Centred,
}


def case(name, on, **options):
    if name == "typed":
        data = two_types(on, **options)
        module = pyg.to_hetero(pyg.GraphSAGE((-1, -1), 8, 2, 3), data.metadata())
        module(data.x_dict, data.edge_index_dict)
        return data, module.eval()
    data = one_type(on, **options)
    if name == "weighted":
        data.edge_weight = torch.rand(data.num_edges)
    return data, MODULES[name]().eval()


def typed(data):
    """Gives a graph of one type the form of one with several."""
    if isinstance(data, HeteroData):
        return copy.copy(data)
    other = HeteroData()
    for key, value in data.items():
        is_of_edges = key.startswith("edge") or (key == "when" and len(value) != len(data.x))
        other[("node", "to", "node") if is_of_edges else "node"][key] = value
    return other


@torch.no_grad()
def forward(module, data):
    """Takes a graph from `typed`, and returns the outputs by type."""
    if data.node_types != ["node"]:
        return module(data.x_dict, data.edge_index_dict)
    edges = data.edge_stores[0]
    weights = [edges.edge_weight] if isinstance(module, Weighted) else []
    return {"node": module(data["node"].x, edges.edge_index, *weights)}


def as_it_stood(data, time, seed_type=None, seed=None):
    """Also returns each type's nodes that are present."""
    data = typed(data)
    exists = {
        name: store.when <= time if "when" in store else torch.ones(len(store.x), dtype=torch.bool)
        for name, store in data.node_items()
    }
    counts = {
        key: exists[key[0]][store.edge_index[0]] & (store.when <= time if "when" in store else True)
        for key, store in data.edge_items()
    }
    if seed_type:
        exists[seed_type][seed] = True
    present = {name: mask.nonzero()[:, 0] for name, mask in exists.items()}
    return data.edge_subgraph(counts).subgraph(present), present


def own_answers(module, data, ids, at):
    seed_type = typed(data).node_types[0]
    rows = []
    for seed, time in zip(ids, at, strict=True):
        snapshot, present = as_it_stood(data, time, seed_type, seed)
        rows.append(forward(module, snapshot)[seed_type][present[seed_type] == seed])
    return torch.cat(rows)


def latest_subgraph(data, seed, time, fanouts):
    """Takes the latest edges, and among equal times those that come later in the edge index."""
    data = typed(data)
    reached = {name: [] for name in data.node_types}
    reached[data.node_types[0]].append(int(seed))
    frontier = copy.deepcopy(reached)
    taken = {key: [] for key in data.edge_types}
    for fanout in fanouts:
        new = {name: [] for name in reached}
        for key, store in data.edge_items():
            sources, targets = store.edge_index.tolist()
            own = store.when if "when" in store else data[key[0]].get("when")
            own = None if own is None else (own if "when" in store else own[sources]).tolist()
            for target in frontier[key[2]]:
                usable = [
                    n for n, v in enumerate(targets) if v == target and (not own or own[n] <= time)
                ]
                assert own or len(usable) <= fanout, "edges without times are drawn at random"
                for edge in sorted(usable, key=lambda n: own[n] if own else 0)[-fanout:]:
                    taken[key].append(edge)
                    if sources[edge] not in reached[key[0]]:
                        reached[key[0]].append(sources[edge])
                        new[key[0]].append(sources[edge])
        frontier = new
    part = data.edge_subgraph({key: torch.tensor(e, dtype=torch.long) for key, e in taken.items()})
    return part.subgraph(
        {name: torch.tensor(ids, dtype=torch.long) for name, ids in reached.items()}
    )


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
