"""Times `rgat-bench accuracy` on MLPerf's count of answers and on ten times as many.

Run as `python benchmarks/scoring.py`.
"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch

from rgat_bench.harness.official import SAMPLES

_ROUNDS = 5


def write_case(folder: Path, count: int) -> None:
    """Labels, a split and a log in LoadGen's own form. Scoring reads no graph."""
    rng = np.random.default_rng(0)
    labels = rng.integers(2983, size=2 * count)
    (folder / "paper").mkdir(parents=True)
    np.save(folder / "paper/node_label_2K.npy", labels.astype(np.float32))
    torch.save(torch.from_numpy(rng.permutation(len(labels))[:count]), folder / "val_idx.pt")
    entries = (
        f'{{ "seq_id" : {n}, "qsl_idx" : {index}, "data" : "{labels[n].tobytes().hex().upper()}" }}'
        for n, index in enumerate(rng.permutation(count))
    )
    (folder / "log.json").write_text("[\n" + ",\n".join(entries) + "\n]\n")


def seconds(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def main(scratch: Path) -> None:
    commands = {"importing torch alone": ["-c", "import torch"]}
    for count in (SAMPLES, 10 * SAMPLES):
        write_case(folder := scratch / str(count), count)
        files = f"--dataset-path={folder}", f"--mlperf-accuracy-file={folder}/log.json"
        commands[f"{count:,} answers"] = ["-m", "rgat_bench", "accuracy", *files]
    rounds = [[seconds(*command) for command in commands.values()] for _ in range(_ROUNDS)]
    for name, times in zip(commands, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {median(times):.1f} s ({min(times):.1f} to {max(times):.1f})")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
