"""Measures `accuracy` and `check` on MLPerf's number of answers and on ten times as many.

Run as `python benchmarks/scoring.py [ROUNDS]`.
"""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import torch

from rgat_bench.harness.accuracy_log import ACCURACY_LOG
from rgat_bench.harness.official import SAMPLES

_ROUNDS = 5


def write_case(folder: Path, count: int) -> None:
    """Writes labels, a split and an accuracy log. Scoring does not need a graph."""
    rng = np.random.default_rng(0)
    labels = rng.integers(2983, size=2 * count)
    (folder / "paper").mkdir(parents=True)
    np.save(folder / "paper/node_label_2K.npy", labels.astype(np.float32))
    torch.save(torch.from_numpy(rng.permutation(len(labels))[:count]), folder / "val_idx.pt")
    entries = (
        f'{{ "seq_id" : {n}, "qsl_idx" : {index}, "data" : "{labels[n].tobytes().hex().upper()}" }}'
        for n, index in enumerate(rng.permutation(count))
    )
    with (folder / ACCURACY_LOG).open("w") as log:
        log.write(f"[\n{next(entries)}")
        log.writelines(f",\n{entry}" for entry in entries)
        log.write("\n]\n")


def measure(*arguments: str) -> tuple[float, int]:
    """Returns the wall time in seconds, and the peak total RSS of the command's processes."""
    start, peak = time.perf_counter(), 0
    command = psutil.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    while command.poll() is None:
        with suppress(psutil.Error):
            family = [command, *command.children(recursive=True)]
            peak = max(peak, sum(process.memory_info().rss for process in family))
        time.sleep(0.05)
    assert command.returncode in (0, 3)  # `check` fails these made-up scores
    return time.perf_counter() - start, peak


def main(scratch: Path, rounds: int) -> None:
    commands = {"importing torch alone": ["-c", "import torch"]}
    for count in (SAMPLES, 10 * SAMPLES):
        write_case(folder := scratch / str(count), count)
        files = f"--dataset-path={folder}", f"--mlperf-accuracy-file={folder / ACCURACY_LOG}"
        commands[f"accuracy, {count:,} answers"] = ["-m", "rgat_bench", "accuracy", *files]
        commands[f"check, {count:,} answers"] = ["-m", "rgat_bench", "check", str(folder)]
    measured = [[measure(*command) for command in commands.values()] for _ in range(rounds)]
    for name, results in zip(commands, zip(*measured, strict=True), strict=True):
        times, peaks = zip(*results, strict=True)
        spread = f"{min(times):.1f} to {max(times):.1f}"
        print(f"{name}: {median(times):.1f} s ({spread}), {max(peaks) / 1e6:,.0f} MB")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else _ROUNDS)
