"""Reproduces the figures about a changing graph in docs/performance.md.

    python benchmarks/changes.py FOLDER

FOLDER holds the server's journals meanwhile, so it must be on the disk that you want to measure.
wrk must be installed. It exits with 1 if a ratio misses its bound.
"""

import json
import os
import re
import subprocess
import sys
import time
from argparse import ArgumentParser, RawTextHelpFormatter
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil
import torch
from engine import ROOT
from engine_cases import seconds, serving_case
from ratios import Bounds, Comparison, interleaved

from rgat_bench import Predictor

NODES, EDGES_AT_A_TIME, CONNECTIONS = 200_000, 1000, 64
LIVE_EDGES, HISTORY = 10_000, 1_000_000
SECONDS_OF_CALLS = 3
ROUTE = "/v2/models/model/"
ONE_ID = '{"name":"ids","datatype":"INT64","shape":[1],"data":[%d]}'
ONE_EDGE = '{"name":"new_edges","datatype":"INT64","shape":[2,1],"data":[%d,%d]}'
SCRIPT = """
function request()
  local tensor = string.format('%(tensor)s', math.random(0, %(last)d), math.random(0, %(last)d))
  return wrk.format("POST", nil, nil, '{"inputs":[' .. tensor .. ']}')
end
"""


def one_edge(bounds: Bounds, folder: Path) -> None:
    """The calls go to a graph that has never changed, where they are fastest."""
    options = serving_case()

    def microseconds(call: Callable[[list], object], shape: tuple[int, ...]) -> float:
        arguments = torch.randint(NODES, (4000, *shape)).tolist()
        return 1e6 * seconds(lambda: list(map(call, arguments))) / len(arguments)

    with Predictor(**options) as changing, Predictor(**options) as still:
        found = interleaved(
            partial(microseconds, lambda edge: changing.add(new_edges=edge), (2, 1)),
            partial(microseconds, still.predict, (1,)),
        )
    bounds.at_most(3, "Adding one edge, against a call for one id", found._replace(unit="µs"))


def growth(bounds: Bounds, folder: Path) -> None:
    """The first call meets the backlog. The calls never pause, so the merge competes with them."""
    options = serving_case()
    ids = torch.randint(NODES, (16_384,))
    new_edges = torch.randint(NODES, (2, options["dataset"].num_edges // 10))

    def rate(predictor: Predictor) -> float:
        start = time.perf_counter()
        predictor.predict(ids)
        return len(ids) / (time.perf_counter() - start)

    def rates() -> tuple[float, float, float]:
        with Predictor(**options) as predictor:
            before = median(rate(predictor) for _ in range(5))
            for edges in new_edges.split(EDGES_AT_A_TIME, dim=1):
                predictor.add(new_edges=edges)
            end = time.monotonic() + SECONDS_OF_CALLS
            first = rate(predictor)
            while time.monotonic() < end:
                rate(predictor)
            return before, first, median(rate(predictor) for _ in range(5))

    rounds = [rates() for _ in range(4)][1:]  # the first compiles
    before, first, later = map(list, zip(*rounds, strict=True))
    title = "Full batches after a tenth more edges, against before"
    print(f"{title}, at once: {Comparison(first, before)}")
    bounds.at_least(0.7, f"{title}, {SECONDS_OF_CALLS} s later", Comparison(later, before))


class Server(NamedTuple):
    address: str
    process: psutil.Process


def model() -> torch.nn.Module:
    return serving_case(nodes=1)["model"]


@contextmanager
def server(folder: Path, state: str) -> Iterator[Server]:
    """Yields once the server is ready."""
    if not (graph := folder / "graph.pt").exists():
        torch.save(serving_case()["dataset"], graph)
    command = [sys.executable, "-m", "rgat_bench", "serve", "--dataset-path", graph]
    command += ["--model-name", "changes:model", "--random-weights", "--fanouts", "15,10"]
    command += ["--device", "cpu", "--port", "0", "--drain", "0", "--state", folder / state]
    path = os.pathsep.join([str(ROOT), str(ROOT / "benchmarks")])
    environment = os.environ | {"PYTHONPATH": path}
    with (
        (log := folder / "server.log").open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=environment) as process,
    ):
        try:
            while not (address := re.search(r"Serving .* http://(\S+)\n", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.01)
            yield Server(address[1], psutil.Process(process.pid))
        finally:
            process.terminate()


def durable(bounds: Bounds, folder: Path) -> None:
    def rate(route: str, tensor: str) -> float:
        (script := folder / "script.lua").write_text(SCRIPT % {"tensor": tensor, "last": NODES - 1})
        flags = ["-t1", f"-c{CONNECTIONS}", "-d3s", "--timeout", "30s", "-s", script]
        time.sleep(0.5)  # lets the last merge end
        url = f"http://{running.address}{ROUTE}{route}"
        report = subprocess.check_output(["wrk", *flags, url], text=True)
        assert not re.search("Non-2xx|Socket errors", report), report
        return float(re.search(r"Requests/sec:\s*(\S+)", report)[1])

    with server(folder, "durable") as running:
        found = interleaved(partial(rate, "update", ONE_EDGE), partial(rate, "infer", ONE_ID), 5)
    bounds.at_least(0.25, "Durable updates of one edge, against requests for one id", found)


def come_and_go(running: Server, count: int) -> list[float]:
    """Adds edges and removes the oldest. Returns the server's memory after each change, in MB."""
    live: deque[torch.Tensor] = deque()
    readings = []
    with closing(HTTPConnection(running.address)) as connection:
        for edges in torch.randint(NODES, (2, count)).split(EDGES_AT_A_TIME, dim=1):
            live.append(edges)
            tensors = {"new_edges": edges}
            if len(live) * EDGES_AT_A_TIME > LIVE_EDGES:
                tensors["removed_edges"] = live.popleft()
            inputs = [
                {"name": name, "datatype": "INT64", "shape": t.shape, "data": t.flatten().tolist()}
                for name, t in tensors.items()
            ]
            connection.request("POST", ROUTE + "update", json.dumps({"inputs": inputs}))
            answer = connection.getresponse()
            text = answer.read()
            assert answer.status == 200, text
            readings.append(running.process.memory_info().rss / 1e6)
    return readings


def history(bounds: Bounds, folder: Path) -> None:
    """Both journals end with the same number of edges."""
    with server(folder, "short") as running:
        come_and_go(running, LIVE_EDGES)
    with server(folder, "long") as running:
        readings = come_and_go(running, HISTORY)
    peaks = torch.tensor(readings).view(10, -1).amax(1).tolist()
    note = "the peak of each tenth is " + ", ".join(f"{peak:,.0f}" for peak in peaks)
    found = Comparison([max(peaks[5:])], [max(peaks[:5])], "MB", note)
    bounds.at_most(1.1, f"Memory while {HISTORY:,} edges come and go, by halves", found)

    def restart(state: str) -> float:
        start = time.perf_counter()
        with server(folder, state):
            return time.perf_counter() - start

    found = interleaved(partial(restart, "long"), partial(restart, "short"), 3)
    long, short = (
        sum(file.stat().st_size for file in (folder / state).iterdir()) / 1e6
        for state in ("long", "short")
    )
    found = found._replace(unit="s", note=f"the journals have {long:.1f} and {short:.1f} MB")
    bounds.at_most(1.2, f"A restart after {HISTORY:,} edges, against {LIVE_EDGES:,}", found)


if __name__ == "__main__":
    parts = {"one-edge": one_edge, "growth": growth, "durable": durable, "history": history}
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    bounds = Bounds()
    with TemporaryDirectory(dir=given.folder.resolve()) as scratch:
        for part in given.only:
            torch.manual_seed(0)
            parts[part](bounds, Path(scratch))
    sys.exit(not bounds.hold)
