"""Times a GraphSAGE on PyG's `NeighborLoader`, for `times.py`, in an environment with pyg-lib.

Run as `python loader_baseline.py FILE`. Each line of input names a strategy. It is answered with a
line of JSON about one round, so the caller can put its own rounds in between.
"""

import os
import sys

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as on our side
os.environ["CONDA_PREFIX"] = sys.prefix  # conda-forge's torch cannot compile without it

import json
import time
from collections.abc import Callable
from functools import cache, partial

import torch
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GraphSAGE
from torch_geometric.typing import WITH_PYG_LIB

CORES = torch.get_num_threads()
Forward = Callable[[Data], torch.Tensor]


def trimmed(module: torch.nn.Module, batch: Data) -> torch.Tensor:
    return module(
        batch.x,
        batch.edge_index,
        num_sampled_nodes_per_hop=batch.num_sampled_nodes,
        num_sampled_edges_per_hop=batch.num_sampled_edges,
    )


class Baseline:
    def __init__(self, case: dict) -> None:
        self.case = case
        model = GraphSAGE(*case["sizes"]).eval()
        model.load_state_dict(case["weights"])
        self.forwards: dict[str, Forward] = {
            "as it stands": lambda batch: model(batch.x, batch.edge_index),
            "trimmed": partial(trimmed, model),
            "trimmed and compiled": partial(trimmed, torch.compile(model, dynamic=True)),
        }

    def loader(self, strategy: str, workers: int) -> NeighborLoader:
        case = self.case
        data = Data(case["x"], case["edge_index"])
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        if strategy != "without time":
            data.edge_time = case["edge_time"]
            options |= {"time_attr": "edge_time", "input_time": case["times"]}
            options["temporal_strategy"] = strategy
        return NeighborLoader(
            data, case["fanouts"], case["seeds"], batch_size=case["batch_size"], **options
        )

    @torch.no_grad()
    def round(self, loader: NeighborLoader, form: str) -> dict:
        workers = loader.num_workers
        torch.set_num_threads(max(1, CORES - workers))
        start = time.perf_counter()
        outputs = [self.forwards[form](batch)[: batch.batch_size] for batch in loader]
        return {
            "seconds": time.perf_counter() - start,
            "form": f"{form}, num_workers={workers}",
            "first_outputs": outputs[0].tolist(),
        }

    def fastest(self, strategy: str) -> Callable[[], dict]:
        """Chooses the module's form first, and then the number of the loader's workers."""

        def seconds(job: Callable[[], dict]) -> float:
            return min(job()["seconds"] for _ in range(2))  # the first compiles, or starts workers

        loaders = [self.loader(strategy, workers) for workers in sorted({0, CORES // 2, CORES})]
        form = min(self.forwards, key=lambda name: seconds(partial(self.round, loaders[0], name)))
        return min((partial(self.round, loader, form) for loader in loaders), key=seconds)


if __name__ == "__main__":
    if not WITH_PYG_LIB:
        sys.exit(f"{sys.executable} has no pyg-lib")
    fastest = cache(Baseline(torch.load(sys.argv[1])).fastest)
    for line in sys.stdin:
        print(json.dumps(fastest(line.strip())()), flush=True)
