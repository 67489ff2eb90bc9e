"""Reproduces the figures for every node and for single calls in docs/performance.md.

    python benchmarks/engine.py [--tolokers FILE]

FILE is `data/tolokers.npz` of yandex-research/heterophilous-graphs. The baselines need a C++
compiler. It exits with 1 if a ratio misses its bound.
"""

import json
import os
import subprocess
import sys
from argparse import ArgumentParser, RawTextHelpFormatter
from pathlib import Path

from ratios import Bounds, Comparison

ROOT = Path(__file__).resolve().parents[1]
CALLS = {
    "batches": "Full batches",
    "1": "One thread of single ids",
    "64": "64 threads of single ids",
    "1 new": "One thread of single new nodes",
    "64 new": "64 threads of single new nodes",
}


def case(*arguments: object) -> dict:
    """Each case has a process of its own, so that it inherits no other's memory."""
    command = [sys.executable, ROOT / "benchmarks" / "engine_cases.py", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return json.loads(subprocess.check_output(command, env=environment))


def every_node(bounds: Bounds, tolokers: Path | None) -> None:
    def report(bound: float, title: str, found: dict) -> None:
        times = Comparison([found["ours"]], [found["theirs"]], "s", found["pass"])
        bounds.at_most(bound, f"The time for every node, {title}", times)

    graphs = {"arxiv's size": []} | ({"Tolokers": [tolokers]} if tolokers else {})
    for graph, arguments in graphs.items():
        for model, found in case("every_node", *arguments).items():
            report(0.5, f"{model}, {graph}", found)
    report(1.2, "not taken over", case("not_taken_over"))


def growth() -> None:
    small, large = (case("growth", scale) for scale in (1, 10))
    for name, unit, size in (("seconds", "s", 1), ("bytes", "GB", 1e9)):
        found = Comparison([large[name] / size], [small[name] / size], unit)
        print(f"Ten times the graph: {found}", flush=True)


def calls() -> None:
    for key, rate in case("calls", *CALLS).items():
        print(f"{CALLS[key]}: {rate:,.0f} samples/s", flush=True)


if __name__ == "__main__":
    bounds = Bounds()
    parts = {
        "every-node": lambda: every_node(bounds, given.tolokers),
        "growth": growth,
        "calls": calls,
    }
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument("--tolokers", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    given = parser.parse_args()
    for part in given.only:
        parts[part]()
    sys.exit(not bounds.hold)
