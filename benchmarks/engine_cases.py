"""Times one case of `benchmarks/engine.py`, and prints JSON: `engine_cases.py CASE [ARGUMENT]`."""

import os

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as in a run; this helps only PyG

import copy
import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from threading import Event, Thread

import numpy as np
import psutil
import torch
from torch_geometric import nn
from torch_geometric.data import Data
from torch_geometric.utils import to_torch_csr_tensor, to_undirected

from rgat_bench import Predictor

ARXIV_NODES, ARXIV_EDGES, ROUNDS = 169_343, 1_166_243, 5
Job = Callable[[], object]


def seconds(job: Job) -> float:
    time.sleep(0.2)  # lets the other side's threads stop spinning
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def serving_case(nodes: int = 200_000) -> dict:
    data = Data(x=torch.randn(nodes, 128), edge_index=torch.randint(nodes, (2, 20 * nodes)))
    model = nn.GraphSAGE(128, 128, 2, 8)
    return {"dataset": data, "model": model, "fanouts": [15, 10], "device": "cpu"}


def skewed_graph(nodes: int = ARXIV_NODES, edges: int = ARXIV_EDGES) -> Data:
    """An end of an edge has the weight `(rank + 10) ** -skew`."""

    def end(skew: float) -> np.ndarray:
        weights = (np.arange(nodes) + 10.0) ** -skew
        return np.random.permutation(nodes)[
            np.random.choice(nodes, edges, p=weights / weights.sum())
        ]

    ends = torch.tensor(np.stack([end(0.3), end(0.7)]))
    return Data(x=torch.randn(nodes, 128), edge_index=to_undirected(ends))


def calls(*wanted: str) -> dict[str, float]:
    """Returns samples/s from 1 and 64 threads of single ids or new nodes, and from full batches."""
    ids = torch.randint(200_000, (16_384,))
    singles = [[each] for each in ids.tolist()]
    row = torch.randn(1, 128)
    neighbours = torch.randint(200_000, (1024, 20))
    spokes = torch.stack([neighbours, torch.full_like(neighbours, 200_000)], 1)
    edges = list(torch.cat([spokes, spokes.flip(1)], 2))
    with Predictor(**serving_case()) as predictor:

        def ask(lists: list) -> None:
            for some in lists:
                predictor.predict(some)

        def ask_for_new_nodes(lists: list) -> None:
            for (first,) in lists:
                predictor.predict([200_000], new_nodes=row, new_edges=edges[first % len(edges)])

        def rate(threads: int, count: int, ask: Callable[[list], None] = ask) -> float:
            shares = [singles[first:count:threads] for first in range(threads)]
            with ThreadPoolExecutor(threads) as pool:
                return count / median(
                    seconds(lambda: list(pool.map(ask, shares))) for _ in range(3)
                )

        ask([ids, *singles[:200]])
        if not wanted or any("new" in name for name in wanted):
            ask_for_new_nodes(singles[:200])
        rates = {
            "batches": lambda: len(ids) / median(seconds(lambda: ask([ids])) for _ in range(3)),
            "1": lambda: rate(1, 2048),
            "64": lambda: rate(64, 8192),
            "1 new": lambda: rate(1, 2048, ask_for_new_nodes),
            "64 new": lambda: rate(64, 8192, ask_for_new_nodes),
        }
        return {name: rates[name]() for name in wanted or rates}


@torch.no_grad()
def against_forward(data: Data, model: torch.nn.Module, passes: dict[str, Job]) -> dict:
    """Returns the seconds for every node: ours, and those of the fastest of the given passes.

    Each is its side's best round. On a virtual machine, touching fresh memory can triple a round.
    """
    ids, expected = range(data.num_nodes), model(data.x, data.edge_index)
    for each in passes.values():
        each()  # compiles, or fills a cache of the degrees
    best = min(passes, key=lambda name: min(seconds(passes[name]) for _ in range(2)))
    with Predictor(dataset=data, model=model, device="cpu") as predictor:
        assert (predictor.predict(ids) - expected).abs().max() < 1e-4 * expected.abs().max()
        rounds = [
            (seconds(passes[best]), seconds(lambda: predictor.predict(ids))) for _ in range(ROUNDS)
        ]
    theirs, ours = map(min, zip(*rounds, strict=True))
    return {"pass": best, "theirs": theirs, "ours": ours}


def at_its_best(data: Data, model: torch.nn.Module) -> dict[str, Job]:
    csr = to_torch_csr_tensor(data.edge_index.flip(0), size=data.num_nodes)

    def own() -> torch.nn.Module:
        for layer in (module := copy.deepcopy(model)).convs:
            layer.cached = True  # only `GCNConv` reads this
        return module

    plain, sparse, compiled = own(), own(), torch.compile(own())
    passes = {
        "on edge_index": lambda: plain(data.x, data.edge_index),
        "compiled": lambda: compiled(data.x, data.edge_index),
    }
    return passes if isinstance(model, nn.GAT) else passes | {"on CSR": lambda: sparse(data.x, csr)}


def every_node(tolokers: str | None = None) -> dict[str, dict]:
    data = skewed_graph()
    if tolokers:
        arrays = np.load(tolokers)
        edges = to_undirected(torch.tensor(arrays["edges"]).T)
        data = Data(torch.tensor(arrays["node_features"]), edges)
    found = {}
    for kind, more in ((nn.GraphSAGE, {}), (nn.GCN, {}), (nn.GAT, {"heads": 4})):
        model = kind(data.num_features, 256, 3, 2 if tolokers else 40, **more).eval()
        found[kind.__name__] = against_forward(data, model, at_its_best(data, model))
    return found


def not_taken_over() -> dict:
    data, model = skewed_graph(40_000, 280_000), nn.EdgeCNN(128, 64, 3, 40).eval()
    return against_forward(data, model, {"on edge_index": lambda: model(data.x, data.edge_index)})


def growth(scale: str) -> dict[str, float]:
    """Returns the seconds for every node of a larger graph, and the memory that the call adds."""
    data = skewed_graph(int(scale) * ARXIV_NODES, int(scale) * ARXIV_EDGES)
    ids, process, done = range(data.num_nodes), psutil.Process(), Event()
    with Predictor(dataset=data, model=nn.GraphSAGE(128, 256, 3, 40), device="cpu") as predictor:
        predictor.predict([0])
        readings = [process.memory_info().rss]

        def watch() -> None:
            while not done.wait(0.005):
                readings.append(process.memory_info().rss)

        Thread(target=watch).start()
        predictor.predict(ids)
        done.set()
        spent = median(seconds(lambda: predictor.predict(ids)) for _ in range(3))
    return {"seconds": spent, "bytes": max(readings) - readings[0]}


if __name__ == "__main__":
    np.random.seed(0)
    torch.manual_seed(0)
    cases = {case.__name__: case for case in (calls, every_node, not_taken_over, growth)}
    print(json.dumps(cases[sys.argv[1]](*sys.argv[2:])))
