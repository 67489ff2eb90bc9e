"""Measures the figures in docs/own-models.md: `python benchmarks/own_models.py [PART ...]`.

The parts are `stock`, which needs a compiled sampler for PyG (pyg-lib or torch-sparse), `sampled`
and `every-node`. All but `sampled` need a C++ compiler.
"""

import os
import sys
from contextlib import suppress
from copy import copy
from functools import partial

from engine_cases import Job, seconds
from layers import CLASSES, MODELS, WIDTH, with_edge_data
from torch_geometric.utils import to_torch_csr_tensor

from rgat_bench.graph.topology import ONLY_RELATION, ONLY_TYPE, Graph, compress
from rgat_bench.sampling.sampler import NeighbourSampler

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

NODES, MEAN_DEGREE = 200_000, 40
SMALL_NODES, SMALL_DEGREE = 40_000, 14  # PyG's own pass needs several rows for each edge
FANOUTS, BATCH, BATCHES, ROUNDS = [15, 10], 256, 16, 7
Side = Callable[[torch.Tensor], object]


def generated_graph(nodes: int = NODES, mean_degree: int = MEAN_DEGREE) -> Data:
    """One end of each edge is uniform, and the other has the weight `(rank + 10) ** -0.5`."""
    count = nodes * mean_degree // 2
    popular = torch.multinomial((torch.arange(nodes) + 10.0) ** -0.5, count, replacement=True)
    edges = torch.stack([torch.randperm(nodes)[popular], torch.randint(nodes, [count])])
    return Data(torch.randn(nodes, WIDTH), to_undirected(edges[:, edges[0] != edges[1]]))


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


def stock() -> None:
    compare(graph := generated_graph(), GraphSAGE(WIDTH, WIDTH, 2, CLASSES).eval())
    compare(graph, GAT(WIDTH, WIDTH, 2, CLASSES, heads=4).eval())


def report(name: str, ours: Job, theirs: Job, rounds: int, baseline: str) -> None:
    ours(), theirs()
    pairs = [(seconds(ours), seconds(theirs)) for _ in range(rounds)]
    ratios, (own, other) = sorted(b / a for a, b in pairs), map(median, zip(*pairs, strict=True))
    gain = f"{median(ratios):.1f} times ({ratios[0]:.1f} to {ratios[-1]:.1f})"
    print(f"  {name}: {gain}; {own:.3f} s against {other:.3f} s {baseline}", flush=True)


@torch.no_grad()
def sampled() -> None:
    """The module gets its batches from our sampler, which is faster than `NeighborLoader`."""
    data = with_edge_data(generated_graph())
    data, batches = data.sort(sort_by_row=False), torch.randperm(NODES)[: 4 * BATCH].split(BATCH)
    graph = Graph(
        {ONLY_TYPE: NODES}, {ONLY_RELATION: compress([tuple(data.edge_index.numpy())], NODES)}
    )
    sampler = NeighbourSampler(graph, ONLY_TYPE, tuple(FANOUTS))

    def as_it_stands(model: torch.nn.Module) -> None:
        for seeds in batches:
            subgraph = sampler.sample(seeds.numpy())
            edges = torch.from_numpy(subgraph.edges[ONLY_RELATION].edge_index())
            batch = Data(data.x.index_select(0, torch.from_numpy(subgraph.nodes[ONLY_TYPE])), edges)
            if name := getattr(model, "attribute", None):
                batch[name] = data[name][sampler.edge_places(subgraph, ONLY_RELATION)]
            model(batch)[:BATCH]

    for name, make in MODELS.items():
        ours = by_predictor(data, model := make().eval(), "fused")
        report(
            name,
            partial(ours, torch.cat(batches)),
            partial(as_it_stands, model),
            ROUNDS,
            "as it stands",
        )


@torch.no_grad()
def every_node() -> None:
    """The baseline is the fastest of the module's passes that give its answer. None is cached."""
    data = with_edge_data(generated_graph(SMALL_NODES, SMALL_DEGREE))
    for name, make in MODELS.items():
        expected = (model := make().eval())(data)

        def is_right(job: Job, expected: torch.Tensor = expected) -> bool:
            return (job() - expected).abs().max() < 1e-4 * expected.abs().max()

        is_weighted = getattr(model, "attribute", None) == "edge_weight"
        matrix = to_torch_csr_tensor(
            data.edge_index.flip(0), data.edge_weight if is_weighted else None, SMALL_NODES
        )
        torch.compiler.reset()
        passes, times = (
            {
                "on edge_index": partial(model, data),
                "on CSR": partial(model, copy(data).update({"edge_index": matrix})),
                "compiled": partial(torch.compile(model), data),
            },
            {},
        )
        for form, job in passes.items():
            with suppress(Exception):  # some layers take no matrix
                if is_right(job):
                    times[form] = min(seconds(job), seconds(job))
        with Predictor(dataset=data, model=model, backend="fused", device="cpu") as predictor:
            assert is_right(predictor.predict)
            report(name, predictor.predict, passes[best := min(times, key=times.get)], 5, best)


if __name__ == "__main__":
    print(f"torch {torch.__version__}, PyG {torch_geometric.__version__}")
    parts = {"stock": stock, "sampled": sampled, "every-node": every_node}
    for part in sys.argv[1:] or parts:
        torch.manual_seed(0)
        print(part)
        parts[part]()
