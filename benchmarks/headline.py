"""Measures the headline figures, prints their table in Markdown, and draws their chart.

    python benchmarks/headline.py FOLDER --reference "PYTHON graph/R-GAT/main.py" --pyg-lib PYTHON

FOLDER receives a generated graph of 10 GB, which later runs reuse. The reference is that of
mlcommons/inference, with the Python of `make .envs/dgl/ready`. The other Python is that of
`make .envs/pyg-lib/ready`. It also needs `pip install faiss-cpu` and a C++ compiler.
"""

import shlex
import sys
from argparse import ArgumentParser, RawTextHelpFormatter
from collections.abc import Iterator
from html import escape
from itertools import chain, islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import engine_cases
import links
import numpy as np
import times
import torch
from engine import ROOT
from ratios import Comparison, rounded
from torch_geometric.nn import GraphSAGE

import rgat_bench
from rgat_bench.analysis.trials import Side, rounds

BATCH, OWN_SECONDS = 256, 5
REFERENCE_FLAGS = (
    "--dataset igbh-dgl-small --device cpu --scenario {scenario} --max-batchsize {batch} "
    "--user_conf {user_conf} --output {output}"
)
INK, BAR = "#777777", "#3b82d6"  # each has a contrast of about four against white and black
CHART_WIDTH, ROW_HEIGHT, BARS_START, LONGEST_BAR = 760, 44, 290, 410


class Row(NamedTuple):
    task: str
    baseline: str
    rates: Comparison

    @property
    def speed_up(self) -> str:
        ratio = self.rates.ratio
        return f"{ratio:.1f}" if ratio < 9.95 else f"{ratio:.0f}"


def faster_reference(command: str, graph: Path) -> tuple[Side, str]:
    """Tries a batch on each core, and one batch on all of them."""
    cores = torch.get_num_threads()
    flags = f"{REFERENCE_FLAGS} --dataset-path {shlex.quote(str(graph))}"
    sides = {
        f"OMP_NUM_THREADS={each} and --threads {batches}": Side(
            {},
            batch=BATCH,
            count=BATCH * max(2, batches),
            command=f"env OMP_NUM_THREADS={each} {command} {flags} --threads {batches}",
        )
        for each, batches in ((1, cores), (cores, 1))
    }
    setting = max(sides, key=lambda name: sides[name].speed())
    return sides[setting], setting


def rgat(folder: Path, command: str, round_count: int) -> Iterator[Row]:
    """The run that chose the reference's setting is its first round."""
    if not (graph := folder.resolve() / "graph").exists():
        rgat_bench.generate(output=graph, shape="full", size="small")
    options = {"dataset": "igbh-dgl-small", "dataset_path": graph, "random_weights": True}
    options |= {"backend": "fused", "device": "cpu", "max_batchsize": BATCH}
    ours = {dtype: Side(options | {"dtype": dtype}, batch=BATCH) for dtype in ("fp32", "int8")}
    for side in ours.values():  # this also brings the graph into the page cache
        side.count = side.count_for(side.trial(), OWN_SECONDS)
    reference, setting = faster_reference(command, graph)
    next(rounds([*ours.values()]))
    list(islice(rounds([reference, *ours.values()]), round_count - 1))

    def rates(side: Side) -> list[float]:
        return [trial.speed("Offline") for trial in side.trials]

    for dtype, side in ours.items():
        found = Comparison(rates(side), rates(reference), "samples/s", setting)
        yield Row(f"R-GAT Offline, {dtype}", "MLCommons' reference, fp32", found)


def sampled_batches(python: Path) -> Iterator[Row]:
    tasks = {times.WITHOUT_TIME: "Sampled batches", "uniform": "Sampled batches, with time"}
    for strategy, found in times.against_loader(python, tuple(tasks)).items():
        yield Row(tasks[strategy], "NeighborLoader on pyg-lib", found._replace(unit="samples/s"))


def every_node() -> Iterator[Row]:
    data = engine_cases.skewed_graph()
    model = GraphSAGE(data.num_features, 256, 3, 40).eval()
    found = engine_cases.against_forward(data, model, engine_cases.at_its_best(data, model))
    ours, theirs = ([data.num_nodes / found[side]] for side in ("ours", "theirs"))
    rates = Comparison(ours, theirs, "nodes/s", found["pass"])
    yield Row("Every node of a graph", "PyG's own forward pass", rates)


def recommendations() -> Iterator[Row]:
    ours, faiss, _ = ([links.USERS / spent] for spent in links.seconds_for_every_user())
    yield Row("Top 10 for every user", "faiss, exact search", Comparison(ours, faiss, "users/s"))


def table(rows: list[Row]) -> str:
    lines = ["| Task | Baseline | Its rate | Ours | Speed-up |", "|---|---|---|---|---|"]
    for row in rows:
        theirs = rounded(median(row.rates.theirs))
        ours = f"{rounded(median(row.rates.ours))} {row.rates.unit}"
        lines.append(f"| {row.task} | {row.baseline} | {theirs} | {ours} | {row.speed_up} |")
    return "\n".join(lines)


def chart(rows: list[Row]) -> str:
    """The scale is linear, and a dashed line marks the baselines' speed."""
    scale = LONGEST_BAR / max(1, *(row.rates.ratio for row in rows))
    bottom = ROW_HEIGHT * len(rows)
    height = bottom + 24
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{CHART_WIDTH}" height="{height}" '
        f'viewBox="0 0 {CHART_WIDTH} {height}" role="img" fill="{INK}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="15">',
        "<title>The speed of rgat-bench, as a multiple of each baseline's</title>",
    ]
    label = f'x="{BARS_START - 12}" text-anchor="end"'
    for place, row in enumerate(rows):
        top = ROW_HEIGHT * place
        length = scale * row.rates.ratio
        lines += [
            f'<text {label} y="{top + 19}" font-weight="bold">{escape(row.task)}</text>',
            f'<text {label} y="{top + 35}" font-size="13">against {escape(row.baseline)}</text>',
            f'<rect x="{BARS_START}" y="{top + 9}" width="{length:.1f}" height="26" fill="{BAR}"/>',
            f'<text x="{BARS_START + max(length, scale) + 8:.1f}" y="{top + 28}" '
            f'font-weight="bold">{row.speed_up}&#215;</text>',
        ]
    one = f"{BARS_START + scale:.1f}"
    lines += [
        f'<path d="M{one} 4V{bottom + 4}" stroke="{INK}" stroke-dasharray="3"/>',
        f'<text x="{one}" y="{bottom + 18}" font-size="13">1&#215; is the baseline</text>',
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--reference", required=True, metavar="COMMAND")
    parser.add_argument("--pyg-lib", required=True, type=Path, metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=2, help="of R-GAT (default: 2)")
    parser.add_argument("--chart", type=Path, default=ROOT / "docs" / "images" / "headline.svg")
    given = parser.parse_args()
    np.random.seed(0)
    torch.manual_seed(0)
    measured = []
    for each in chain(
        rgat(given.folder, given.reference, given.rounds),
        sampled_batches(given.pyg_lib),
        every_node(),
        recommendations(),
    ):
        print(f"{each.task}: {each.rates}", file=sys.stderr, flush=True)
        measured.append(each)
    print(table(measured))
    given.chart.write_text(chart(measured))
