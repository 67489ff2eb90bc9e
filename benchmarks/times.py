"""Reproduces the figures about time in docs/performance.md.

    python benchmarks/times.py --pyg-lib PYTHON

PYTHON has pyg-lib, as `make .envs/pyg-lib/ready` installs it. The baseline needs a C++ compiler.
It exits with 1 if a ratio misses its bound.
"""

import json
import subprocess
import sys
import time
from argparse import ArgumentParser, RawTextHelpFormatter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from engine_cases import seconds, serving_case
from ratios import Bounds, Comparison, interleaved
from torch_geometric.data import Data
from torch_geometric.nn import GCN, GraphSAGE

from rgat_bench import Predictor

BATCH, SEEDS, BASELINE_SEEDS = 256, 16_384, 4096
STRATEGIES, WITHOUT_TIME = ("uniform", "last"), "without time"
HUBS, SMALL_HUB, LARGE_HUB = 40, 100, 100_000


class Case:
    """Gives each edge its own time, since PyG promises no order among equal ones.

    The seeds' times lie in the last tenth, so a seed draws nearly as many edges as without time.
    """

    def __init__(self, options: dict) -> None:
        self.options = options | {"max_batchsize": BATCH}
        self.data = options["dataset"]
        count = self.data.num_edges
        self.edge_time = torch.randperm(count)
        self.seeds = torch.randperm(self.data.num_nodes)[:SEEDS]
        self.times = torch.randint(count - count // 10, count, (SEEDS,))

    def opened(self, strategy: str, **more: object) -> Predictor:
        if strategy != WITHOUT_TIME:
            more["dataset"] = Data(self.data.x, self.data.edge_index, edge_time=self.edge_time)
            more |= {"time_attribute": "edge_time", "temporal_strategy": strategy}
        return Predictor(**self.options | more)

    def rate(self, predictor: Predictor, times: torch.Tensor | None) -> float:
        """Makes one call for each batch, so that batches do not overlap."""
        batches = self.seeds.split(BATCH)
        moments = [None] * len(batches) if times is None else times.split(BATCH)
        calls = list(zip(batches, moments, strict=True))
        return SEEDS / seconds(lambda: [predictor.predict(ids, time=at) for ids, at in calls])


@contextmanager
def baseline(python: Path, case: Case) -> Iterator[Callable[[str], dict]]:
    """Yields a function that times one round of a strategy on `NeighborLoader`."""
    model = case.options["model"]
    given = {
        "x": case.data.x,
        "edge_index": case.data.edge_index,
        "edge_time": case.edge_time,
        "seeds": case.seeds[:BASELINE_SEEDS],
        "times": case.times[:BASELINE_SEEDS],
        "sizes": (model.in_channels, model.hidden_channels, model.num_layers, model.out_channels),
        "weights": model.state_dict(),
        "fanouts": case.options["fanouts"],
        "batch_size": BATCH,
    }

    def ask(strategy: str) -> dict:
        time.sleep(0.2)  # lets our threads stop spinning
        print(strategy, file=process.stdin, flush=True)
        return json.loads(process.stdout.readline() or sys.exit("The baseline failed."))

    with TemporaryDirectory() as folder:
        torch.save(given, file := Path(folder, "case.pt"))
        command = [python, Path(__file__).with_name("loader_baseline.py"), file]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, text=True, **pipes) as process:
            yield ask


def against_loader(python: Path, strategies: tuple[str, ...]) -> dict[str, Comparison]:
    case = Case(serving_case())

    def compare(strategy: str) -> Comparison:
        first = ask(strategy)
        times = None if strategy == WITHOUT_TIME else case.times
        with case.opened(strategy) as predictor:
            if strategy == "last":  # the others draw at random
                outputs = predictor.predict(case.seeds[:BATCH], time=case.times[:BATCH])
                assert torch.allclose(outputs, torch.tensor(first["first_outputs"]), atol=1e-4)
            found = interleaved(
                partial(case.rate, predictor, times),
                lambda: BASELINE_SEEDS / ask(strategy)["seconds"],
            )
        return found._replace(note=first["form"])

    with baseline(python, case) as ask:
        return {strategy: compare(strategy) for strategy in strategies}


def loader(bounds: Bounds, python: Path) -> None:
    for strategy, found in against_loader(python, STRATEGIES).items():
        bounds.at_least(15, f"`{strategy}`, against NeighborLoader", found)


def own_rate(bounds: Bounds) -> None:
    case = Case(serving_case())
    with case.opened(WITHOUT_TIME, sampling="disjoint") as plain:
        for strategy in STRATEGIES:
            with case.opened(strategy) as timed:
                found = interleaved(
                    partial(case.rate, timed, case.times), partial(case.rate, plain, None)
                )
            bounds.at_least(0.5, f"`{strategy}`, against disjoint sampling without time", found)


def graph_of_hubs(degree: int, nodes: int = 20_000) -> Data:
    """Every neighbour of a seed is a hub.

    The hubs' edges come from the same thousand nodes at any degree, so that the caches hold the
    same share of the features.
    """
    targets = torch.arange(HUBS, nodes).repeat(20)
    from_hubs = torch.stack([torch.randint(HUBS, targets.shape), targets])
    hubs = torch.arange(HUBS).repeat(degree)
    into_hubs = torch.stack([torch.randint(HUBS, HUBS + 1000, hubs.shape), hubs])
    return Data(torch.randn(nodes, 128), torch.cat([from_hubs, into_hubs], 1))


def hubs(bounds: Bounds) -> None:
    """GCN also needs each node's degree at the seed's time."""
    graphs = [graph_of_hubs(degree) for degree in (LARGE_HUB, SMALL_HUB)]
    for kind, strategy in ((GraphSAGE, "uniform"), (GraphSAGE, "last"), (GCN, "uniform")):
        options = serving_case(nodes=1) | {"model": kind(128, 128, 2, 8)}
        with ExitStack() as stack:
            cases = [Case(options | {"dataset": graph}) for graph in graphs]
            sides = [
                partial(case.rate, stack.enter_context(case.opened(strategy)), case.times)
                for case in cases
            ]
            title = f"{kind.__name__}, `{strategy}`, hubs of {LARGE_HUB:,} against {SMALL_HUB}"
            bounds.at_least(0.5, title, interleaved(*sides))


def distinct_times(bounds: Bounds) -> None:
    case = Case(serving_case())
    one_time = case.times.median().expand(SEEDS)
    for strategy in STRATEGIES:
        with case.opened(strategy) as predictor:
            found = interleaved(
                partial(case.rate, predictor, case.times), partial(case.rate, predictor, one_time)
            )
        bounds.at_least(0.5, f"`{strategy}`, a time for each seed against one for all", found)


if __name__ == "__main__":
    parts = {
        "loader": lambda bounds: loader(bounds, given.pyg_lib),
        "own-rate": own_rate,
        "hubs": hubs,
        "distinct-times": distinct_times,
    }
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument("--pyg-lib", type=Path, metavar="PYTHON")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    given = parser.parse_args()
    if "loader" in given.only and not given.pyg_lib:
        parser.error("the part `loader` needs --pyg-lib")
    bounds = Bounds()
    for part in given.only:
        torch.manual_seed(0)
        parts[part](bounds)
    sys.exit(not bounds.hold)
