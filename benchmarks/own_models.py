"""Measures the figures in docs/own-models.md: `python benchmarks/own_models.py`.

It needs a compiled sampler for PyG (pyg-lib or torch-sparse) and a C++ compiler.
"""

import os

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as in a run; this helps only PyG

import time
from collections.abc import Callable
from statistics import median

import torch
import torch_geometric
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GAT, GraphSAGE
from torch_geometric.utils import to_undirected

from rgat_bench import Predictor

NODES, WIDTH, CLASSES, MEAN_DEGREE = 200_000, 256, 47, 40
FANOUTS, BATCH, BATCHES, ROUNDS = [15, 10], 256, 16, 7
Side = Callable[[torch.Tensor], object]


def generated_graph() -> Data:
    """One end of each edge is uniform, and the other has the weight `(rank + 10) ** -0.5`."""
    count = NODES * MEAN_DEGREE // 2
    popular = torch.multinomial((torch.arange(NODES) + 10.0) ** -0.5, count, replacement=True)
    edges = torch.stack([torch.randperm(NODES)[popular], torch.randint(NODES, [count])])
    return Data(torch.randn(NODES, WIDTH), to_undirected(edges))


def by_predictor(data: Data, model: torch.nn.Module, backend: str) -> Side:
    """Makes one call for each batch, so that, as in PyG's loop, batches do not overlap."""
    predictor = Predictor(dataset=data, model=model, fanouts=FANOUTS, backend=backend, device="cpu")
    return lambda seeds: [predictor.predict(batch) for batch in seeds.split(BATCH)]


def by_loader(loader: NeighborLoader, model: Callable[..., torch.Tensor], trims: bool) -> Side:
    @torch.no_grad()
    def infer(seeds: torch.Tensor) -> None:
        for batch in map(loader, seeds.split(BATCH)):
            counts = {}
            if trims:
                counts["num_sampled_nodes_per_hop"] = batch.num_sampled_nodes
                counts["num_sampled_edges_per_hop"] = batch.num_sampled_edges
            model(batch.x, batch.edge_index, **counts)[:BATCH]

    return infer


def compare(data: Data, model: torch.nn.Module) -> None:
    loader, compiled = NeighborLoader(data, FANOUTS), torch.compile(model, dynamic=True)
    sides = {
        "fused": by_predictor(data, model, "fused"),
        "as it stands, on our sampler": by_predictor(data, model, "pyg"),
        "as it stands, on NeighborLoader": by_loader(loader, model, trims=False),
        "compiled": by_loader(loader, compiled, trims=False),
    }
    if torch_geometric.typing.WITH_PYG_LIB:  # torch-sparse does not count the nodes of each hop
        sides["trimmed"] = by_loader(loader, model, trims=True)
        sides["trimmed and compiled"] = by_loader(loader, compiled, trims=True)
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + ROUNDS):
        seeds = torch.randperm(NODES)[: BATCH * BATCHES]
        for name, infer in sides.items():
            time.sleep(0.3)  # lets the other side's threads stop spinning
            start = time.perf_counter()
            infer(seeds)
            rates[name].append(len(seeds) / (time.perf_counter() - start))
    print(type(model).__name__)
    for name, (_, *own) in rates.items():  # the first round compiles
        ratios = sorted(a / b for a, b in zip(rates["fused"][1:], own, strict=True))
        gain = f"{median(ratios):.1f} times that ({ratios[0]:.1f} to {ratios[-1]:.1f})"
        print(f"  {name}: {median(own):,.0f} samples/s; fused is {gain}", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    graph = generated_graph()
    print(f"torch {torch.__version__}, PyG {torch_geometric.__version__}, {graph}")
    compare(graph, GraphSAGE(WIDTH, WIDTH, 2, CLASSES).eval())
    compare(graph, GAT(WIDTH, WIDTH, 2, CLASSES, heads=4).eval())
