"""Reproduces the table of links in docs/performance.md. It needs `pip install faiss-cpu`.

Run as `python benchmarks/links.py [CASE ...]`. No baseline pays for leaving out known items.
"""

import sys
import time
from collections.abc import Callable
from statistics import median

import faiss
import torch
from torch import nn
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.transforms import ToUndirected

from rgat_bench import Predictor
from rgat_bench.runtime.peaks import Peaks

USERS, ITEMS, WIDTH, ROUNDS = 20_000, 50_000, 64, 5
RATES = "user", "rates", "item"


def shop(users: int = USERS, items: int = ITEMS) -> HeteroData:
    data = HeteroData()
    data["user"].x = torch.randn(users, 48)
    data["item"].x = torch.randn(items, 24)
    data[RATES].edge_index = random_pairs(data, 20 * users).unique(dim=1)
    return ToUndirected()(data)


def random_pairs(data: HeteroData, count: int) -> torch.Tensor:
    return torch.stack([torch.randint(data[name].num_nodes, (count,)) for name in RATES[::2]])


class Dot(nn.Module):
    def __init__(self, data: HeteroData) -> None:
        super().__init__()
        self.encoder = to_hetero(GraphSAGE((-1, -1), WIDTH, 2), data.metadata())
        self.encoder(data.x_dict, data.edge_index_dict)

    def decode(self, users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        return (users * items).sum(-1)

    def forward(self, x_dict: dict, edge_index_dict: dict, edge_label_index: torch.Tensor):
        z = self.encoder(x_dict, edge_index_dict)
        return self.decode(z["user"][edge_label_index[0]], z["item"][edge_label_index[1]])


class Perceptron(Dot):
    def __init__(self, data: HeteroData) -> None:
        super().__init__(data)
        self.head = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def decode(self, users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        return self.head(torch.cat([users, items], -1)).view(-1)


def seconds(*jobs: Callable[[], object]) -> list[float]:
    """Returns each job's median time. They take turns, after one round that warms them."""

    def once(job: Callable[[], object]) -> float:
        time.sleep(0.2)  # lets the other side's threads stop spinning
        start = time.perf_counter()
        job()
        return time.perf_counter() - start

    rounds = [[once(job) for job in jobs] for _ in range(ROUNDS + 1)]
    return [median(times) for times in zip(*rounds[1:], strict=True)]


def opened(data: HeteroData, model: Dot, **options: object) -> Predictor:
    return Predictor(dataset=data, model=model.eval(), link=RATES, device="cpu", **options)


def embeddings(data: HeteroData, model: Dot) -> tuple[torch.Tensor, torch.Tensor]:
    z = model.encoder(data.x_dict, data.edge_index_dict)
    return z["user"], z["item"]


def indexed(items: torch.Tensor) -> faiss.Index:
    """The search is exact, as ours is."""
    index = faiss.IndexFlatIP(WIDTH)
    index.add(items.numpy())
    return index


@torch.no_grad()
def seconds_for_every_user() -> list[float]:
    """Returns our time, faiss's and torch's. Only ours includes the embeddings."""
    model = Dot(data := shop())
    users, items = embeddings(data, model)
    index = indexed(items)
    with opened(data, model) as predictor:
        return seconds(
            predictor.recommend,
            lambda: index.search(users.numpy(), 10),
            lambda: [(block @ items.T).topk(10) for block in users.split(256)],
        )


def every_user() -> None:
    ceiling = Peaks("cpu", torch.get_num_threads()).operations_per_second("fp32")
    ours, flat, blocked = seconds_for_every_user()
    share = 2 * USERS * ITEMS * WIDTH / ours / ceiling
    print(f"Every user: {USERS / ours:,.0f} users/s, {share:.0%} of the ceiling")
    for name, theirs in (("faiss", flat), ("torch", blocked)):
        print(f"    {theirs / ours:.1f} times {name}'s {USERS / theirs:,.0f}")


def one_user() -> None:
    model = Dot(data := shop())
    users, items = embeddings(data, model)
    index = indexed(items)
    with opened(data, model) as predictor:
        ours, flat = seconds(
            lambda: [predictor.recommend([user]) for user in range(500)],
            lambda: [index.search(user, 10) for user in users[:500, None].numpy()],
        )
    print(f"One user: {flat / ours:.1f} times, {500 / ours:,.0f} calls/s against {500 / flat:,.0f}")


def perceptron() -> None:
    """The decoder as written takes minutes for every user, so it is timed on a few."""
    model = Perceptron(data := shop())
    users, items = embeddings(data, model)
    with opened(data, model) as predictor:
        ours, theirs = seconds(
            predictor.recommend,
            lambda: [model.decode(user.expand_as(items), items).topk(10) for user in users[:100]],
        )
    ours, theirs = USERS / ours, 100 / theirs
    print(f"A perceptron: {ours / theirs:.0f} times, {ours:,.0f} users/s against {theirs:,.0f}")


def pairs() -> None:
    model = Perceptron(data := shop())
    batches = random_pairs(data, 40 * 256).split(256, dim=1)
    options = {"fanouts": [15, 10], "max_batchsize": 256}
    with (
        opened(data, model, **options) as fused,
        opened(data, model, **options, backend="pyg") as plain,
    ):
        ours, theirs = seconds(
            lambda: list(map(fused.score, batches)), lambda: list(map(plain.score, batches))
        )
    rates = f"{40 * 256 / ours:,.0f} pairs/s against {40 * 256 / theirs:,.0f}"
    print(f"Batches of pairs: {theirs / ours:.1f} times, {rates}")


def growth() -> None:
    graphs = shop(4_000, ITEMS), shop(40_000, ITEMS), shop(4_000, 10 * ITEMS)
    small, users, items = seconds(*(opened(data, Dot(data)).recommend for data in graphs))
    print(f"Ten times the users: {users / small:.1f} times; the items: {items / small:.1f} times")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (every_user, one_user, perceptron, pairs, growth)}
    torch.manual_seed(0)
    with torch.no_grad():
        for name in sys.argv[1:] or cases:
            cases[name]()
