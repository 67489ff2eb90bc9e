"""Measures the figures in docs/serving.md: `python benchmarks/serving.py FOLDER [PART ...]`.

The parts are `new-node`, `wrk`, `client` and `memory`. FOLDER receives about 4 GB of files, and wrk
must be installed.
"""

import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median
from urllib.request import urlopen

import numpy as np
import psutil
import torch
from engine import ROOT
from engine_cases import seconds, serving_case
from torch_geometric.nn import GraphSAGE

import rgat_bench
from rgat_bench import Predictor

NODES, LIMIT_GB = 200_000, 0.75
LARGE_NODES, LARGE_WIDTH = 1_000_000, 256
COMMAND = [sys.executable, "-m", "rgat_bench"]
ENVIRONMENT = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'benchmarks'}"}
SCRIPT = """
local bodies = {}
function init()
  for n = 1, math.max(64, math.floor(20000 / %(ids)d)) do
    local ids = {}
    for i = 1, %(ids)d do ids[i] = math.random(0, %(last)d) end
    local tensor = '{"name":"ids","datatype":"INT64","shape":[%(ids)d],"data":[%%s]}'
    local body = '{"inputs":[' .. tensor:format(table.concat(ids, ",")) .. ']}'
    bodies[n] = wrk.format("POST", nil, nil, body)
  end
end
function request() return bodies[math.random(#bodies)] end
"""


def small_model() -> torch.nn.Module:
    return GraphSAGE(128, 128, 2, 8)


def large_model() -> torch.nn.Module:
    return GraphSAGE(LARGE_WIDTH, LARGE_WIDTH, 3, 16)


def new_node(folder: Path) -> None:
    """The new node has 20 edges in and 20 out, as a typical node does."""
    count = 2000
    others, own = torch.randint(NODES, (count, 20)), torch.full((count, 20), NODES)
    edges = torch.cat([torch.stack([others, own], 1), torch.stack([own, others], 1)], 2)
    calls = list(zip(others[:, 0].tolist(), torch.randn(count, 1, 128), edges, strict=True))
    with Predictor(**serving_case()) as predictor:

        def plain() -> None:
            for node, _, _ in calls:
                predictor.predict([node])

        def grown() -> None:
            for _, row, ends in calls:
                predictor.predict([NODES], new_nodes=row, new_edges=ends)

        rounds = [(seconds(plain), seconds(grown)) for _ in range(10)][1:]
    first, second = (1e6 * median(each) / count for each in zip(*rounds, strict=True))
    ratio = median(b / a for a, b in rounds)
    print(f"A plain call takes {first:.0f} µs, and with a new node {second:.0f}: {ratio:.2f} times")


@contextmanager
def server(folder: Path) -> Iterator[tuple[str, psutil.Process]]:
    torch.save(serving_case()["dataset"], graph := folder / "serving.pt")
    flags = ["--model-name", "serving:small_model", "--random-weights", "--fanouts", "15,10"]
    command = [*COMMAND, "serve", "--dataset-path", graph, *flags, "--device", "cpu", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT) as process:
        try:
            url = next(m[0] for line in process.stderr if (m := re.search(r"http://\S+", line)))
            yield url, psutil.Process(process.pid)
        finally:
            process.terminate()


def wrk_load(
    folder: Path, url: str, process: psutil.Process, connections: int, ids: int
) -> tuple[float, float]:
    """Returns the requests a second that were answered, and those that were refused."""
    (script := folder / "ids.lua").write_text(SCRIPT % {"ids": ids, "last": NODES - 1})
    flags = ["-t1", f"-c{connections}", "-d5s", "--timeout", "30s", "--latency", "-s", script]
    text = subprocess.check_output(["wrk", *flags, f"{url}/v2/models/model/infer"], text=True)
    total, spent = map(float, re.search(r"(\d+) requests in ([\d.]+)s", text).groups())
    refused = int((re.search(r"Non-2xx.*: (\d+)", text) or [0, 0])[1])
    tail, errors = (
        re.search(r"99%\s+(\S+)", text)[1],
        "".join(re.findall("Socket errors.*", text)),
    )
    print(
        f"  {connections} connections of {ids:,} ids: {(total - refused) / spent:,.0f} "
        f"answered and {refused / spent:,.0f} refused a second; 99th percentile {tail}; "
        f"{process.memory_info().rss / 1e9:.2f} GB {errors}",
        flush=True,
    )
    return (total - refused) / spent, refused / spent


def wrk(folder: Path) -> None:
    with server(folder) as (url, process):
        load = partial(wrk_load, folder, url, process)
        print(f"One id each: {median(load(64, 1)[0] for _ in range(5)):,.0f} samples/s")
        capacity = load(16, 1024)[0]
        print(
            f"Overloaded, it was offered {sum(load(900, 1024)) / capacity:.0f} times its capacity"
        )
        print(f"Afterwards it gives {load(16, 1024)[0] / capacity:.0%} of that capacity")
        statuses = re.findall(
            r'requests_total{status="(\d+)', urlopen(f"{url}/metrics").read().decode()
        )
        print(f"The statuses were {', '.join(statuses)}")


def client(folder: Path) -> None:
    """In Offline with batches of one, our client keeps 64 requests in flight, as wrk does."""
    rounds = []
    with server(folder) as (url, process):
        options = {"dataset_path": folder / "serving.pt", "backend": "http", "url": url}
        for _ in range(5):
            theirs = wrk_load(folder, url, process, 64, 1)[0]
            result = rgat_bench.run(
                **options, max_batchsize=1, count=round(5 * theirs), output=folder / "client"
            )
            rounds.append((ours := result.performance.samples_per_second, theirs))
            print(f"  our client: {ours:,.0f} a second. {result.client_limit or ''}", flush=True)
    ours, theirs = map(median, zip(*rounds, strict=True))
    ratios = sorted(a / b for a, b in rounds)
    print(
        f"--backend http gets {ours:,.0f} samples/s, and wrk {theirs:,.0f}: "
        f"{median(ratios):.0%} ({ratios[0]:.0%} to {ratios[-1]:.0%})"
    )


def large_graph(folder: Path) -> Path:
    """Writes a GraphBolt folder, whose features and two hidden layers take 3.07 GB."""
    if not (metadata := folder / "large" / "metadata.yaml").exists():
        metadata.parent.mkdir()
        rng, shape = np.random.default_rng(0), (LARGE_NODES, LARGE_WIDTH)
        np.save(metadata.with_name("x.npy"), rng.standard_normal(shape, np.float32))
        np.save(
            metadata.with_name("edges.npy"), rng.integers(LARGE_NODES, size=(2, 10 * LARGE_NODES))
        )
        graph = {
            "nodes": [{"num": LARGE_NODES}],
            "edges": [{"format": "numpy", "path": "edges.npy"}],
        }
        features = [{"domain": "node", "name": "feat", "format": "numpy", "path": "x.npy"}]
        metadata.write_text(
            json.dumps({"dataset_name": "large", "graph": graph, "feature_data": features})
        )
    return metadata.parent


def memory(folder: Path) -> None:
    flags = [
        "--dataset-path",
        large_graph(folder),
        "--model-name",
        "serving:large_model",
        "--random-weights",
    ]
    command = [*COMMAND, "predict", *flags, "--device", "cpu"]
    (outputs := folder / "outputs").mkdir(exist_ok=True)

    def run(file: str, *more: str) -> tuple[float, float]:
        """Returns the seconds, and the peak of all its processes' private memory, in GB."""
        start, peak = time.monotonic(), 0
        process = psutil.Popen([*command, "--output", outputs / file, *more], env=ENVIRONMENT)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                readings = [each.memory_info() for each in (process, *process.children())]
                peak = max(peak, sum(each.rss - each.shared for each in readings))
            time.sleep(0.01)
        assert not process.returncode
        return time.monotonic() - start, peak / 1e9

    limit = ["--memory-limit", str(LIMIT_GB)]
    for file, more in (("limited.npy", limit), ("limited.parquet", limit), ("free.npy", [])):
        spent, peak = run(file, *more)
        print(f"{file}: {spent:.1f} s, {peak:.2f} GB of private memory", flush=True)
    limited, free = (np.load(outputs / name) for name in ("limited.npy", "free.npy"))
    print(f"The two differ by {np.abs(limited - free).max():g}")

    whole = {file: file.read_bytes() for file in outputs.iterdir()}
    for _ in range(3):  # kills it at some moment after it has opened its file
        process = psutil.Popen(
            [*command, "--output", outputs / "limited.parquet", *limit], env=ENVIRONMENT
        )
        while not any(str(outputs) in str(link) for link in open_links(process)):
            time.sleep(0.05)
        time.sleep(random.uniform(0, 3))
        for each in (*process.children(), process):
            each.send_signal(signal.SIGKILL)
        process.wait()
        assert whole == {file: file.read_bytes() for file in outputs.iterdir()}
    print("Killed three times, it left only the old files")


def open_links(process: psutil.Process) -> list[Path]:
    with suppress(OSError):
        return [
            fd.readlink()
            for child in process.children()
            for fd in Path(f"/proc/{child.pid}/fd").iterdir()
        ]
    return []


if __name__ == "__main__":
    torch.manual_seed(0)
    (where := Path(sys.argv[1]).resolve()).mkdir(parents=True, exist_ok=True)
    parts = {"new-node": new_node, "wrk": wrk, "client": client, "memory": memory}
    for part in sys.argv[2:] or parts:
        parts[part](where)
