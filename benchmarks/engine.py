"""Reproduces the table of the engine's speed in docs/performance.md.

    python benchmarks/engine.py FOLDER [--tolokers FILE]

FOLDER receives the earlier release and a generated graph of 10 GB, and later runs reuse both. FILE
is `data/tolokers.npz` of yandex-research/heterophilous-graphs. The baselines need a C++ compiler.
It exits with 1 if a ratio is below its minimum.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

import rgat_bench

ROOT, RELEASE = Path(__file__).resolve().parents[1], "5a470f8"
INT8 = ["--dtype", "int8", "--feature-dtype", "int8"]
RUNS = {
    "SingleStream in int8, 90th percentile": (
        1.4,
        ["--scenario", "SingleStream", "--count", "1500", *INT8],
    ),
    "Offline in int8": (1, ["--max-batchsize", "256", "--count", "6144", *INT8]),
    "Offline in fp32": (1, ["--max-batchsize", "256", "--count", "2048"]),
}
CALLS = {
    "1": (4, "One thread of single ids"),
    "64": (8, "64 threads of single ids"),
    "batches": (1, "Full batches"),
}


def python(code: Path, *arguments: object) -> subprocess.CompletedProcess:
    command, environment = (
        [sys.executable, *map(str, arguments)],
        os.environ | {"PYTHONPATH": str(code)},
    )
    done = subprocess.run(command, cwd=code, env=environment, capture_output=True, text=True)
    if done.returncode not in (0, 3):  # so short a run may be INVALID
        sys.exit(done.stderr)
    return done


def case(code: Path, *arguments: object) -> dict:
    return json.loads(python(code, ROOT / "benchmarks" / "engine_cases.py", *arguments).stdout)


def unpacked_release(folder: Path) -> Path:
    if not (release := folder / RELEASE).exists():
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        release.mkdir(parents=True)
        subprocess.run(["tar", "x"], cwd=release, input=archive, check=True)
    return release


class Table:
    def __init__(self, folder: Path, pairs: int) -> None:
        self.folder, self.pairs, self.holds = folder.resolve(), pairs, True
        self.release, self.graph = unpacked_release(self.folder), self.folder / "graph"

    def row(self, title: str, ratio: float, minimum: float, detail: str) -> None:
        self.holds &= ratio >= minimum
        verdict = "" if ratio >= minimum else ", MISSED"
        print(f"{title}: {ratio:.2f} times (at least {minimum:.2g}{verdict}); {detail}", flush=True)

    def against_forward(self, title: str, found: dict, minimum: float) -> None:
        detail = f"{found['ours']:.3f} s against {found['theirs']:.3f} s {found['pass']}"
        self.row(title, found["theirs"] / found["ours"], minimum, detail)

    def against_release(self, title: str, pairs: list[tuple[float, float]], minimum: float) -> None:
        ratios = sorted(ours / theirs for theirs, ours in pairs)
        theirs, ours = map(median, zip(*pairs, strict=True))
        detail = (
            f"{ours:,.0f} against {theirs:,.0f} a second; pairs {ratios[0]:.2f} to {ratios[-1]:.2f}"
        )
        self.row(title, median(ratios), minimum, detail)

    def interleaved(self, measure: Callable[[Path], object]) -> list[tuple]:
        """Returns (release, ours) pairs. The order alternates, so that a drift cancels."""
        orders = ((1, -1)[pair % 2] for pair in range(self.pairs))
        return [tuple([measure(code) for code in (self.release, ROOT)[::o]][::o]) for o in orders]

    def every_node(self, tolokers: Path | None) -> None:
        graphs = {"arxiv's size": []} | ({"Tolokers": [tolokers.resolve()]} if tolokers else {})
        for graph, arguments in graphs.items():
            for model, found in case(ROOT, "every_node", *arguments).items():
                self.against_forward(f"Every node, {model}, {graph}", found, 2)
        self.against_forward("Every node, not taken over", case(ROOT, "not_taken_over"), 1 / 1.2)

    def growth(self) -> None:
        small, large = (case(ROOT, "growth", scale) for scale in (1, 10))
        for name, unit in (("seconds", 1), ("bytes", 1e9)):
            sizes = (
                f"{small[name] / unit:.2f} to {large[name] / unit:.2f} {'s' if unit == 1 else 'GB'}"
            )
            print(
                f"Ten times the graph: {large[name] / small[name]:.1f} times, {sizes}", flush=True
            )

    def calls(self) -> None:
        pairs = self.interleaved(lambda code: case(code, "calls", *CALLS))
        for key, (minimum, title) in CALLS.items():
            self.against_release(title, [(a[key], b[key]) for a, b in pairs], minimum)

    def rgat(self) -> None:
        if not self.graph.exists():
            rgat_bench.generate(output=self.graph, shape="full", size="small")
        for title, (minimum, flags) in RUNS.items():
            pairs = self.interleaved(lambda code, flags=flags: self.speed(code, flags))
            self.against_release(f"R-GAT {title}", pairs, minimum)

    def speed(self, code: Path, flags: list[str]) -> float:
        data = ["--dataset", "igbh-dgl-small", "--dataset-path", self.graph, "--random-weights"]
        python(code, "main.py", *data, *flags, "--device", "cpu", "--output", self.folder / "run")
        found = json.loads((self.folder / "run" / "results.json").read_text())["performance"]
        return (
            1 / found["latencies"]["90"] if "SingleStream" in flags else found["samples_per_second"]
        )


if __name__ == "__main__":
    parts = {
        "every-node": lambda: table.every_node(given.tolokers),
        "growth": lambda: table.growth(),
        "calls": lambda: table.calls(),
        "rgat": lambda: table.rgat(),
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tolokers", type=Path)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    given = parser.parse_args()
    table = Table(given.folder, given.pairs)
    for part in given.only:
        parts[part]()
    sys.exit(not table.holds)
