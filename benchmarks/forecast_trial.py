"""Sets `forecast` against real runs: `python benchmarks/forecast_trial.py FOLDER PAPERS DTYPE GB`.

The second run has only GB of free memory, because this program holds the rest. It needs Linux
without swap, and a graph that fits in memory at first.
"""

import sys
from pathlib import Path

import numpy as np
import psutil

import rgat_bench
from rgat_bench.records import as_range

_SECONDS = 40


def trial(folder: Path, papers: int, dtype: str, gigabytes: float | None) -> None:
    settings = {"dtype": dtype, "feature_dtype": dtype, "device": "cpu", "output": folder / "out"}
    forecast = rgat_bench.forecast(papers=papers, memory=gigabytes, disk=folder, **settings)
    surplus = psutil.virtual_memory().available - 1e9 * gigabytes if gigabytes else 0
    held = np.ones(int(surplus), np.uint8)
    # The first run fills the page cache, as the start of a long run would.
    runs = [rgat_bench.run(folder, random_weights=True, time=_SECONDS, **settings) for _ in "12"]
    rates = " and ".join(f"{run.performance.samples_per_second:,.1f}" for run in runs)
    print(
        f"{papers:,} papers in {dtype}, with {held.nbytes / 1e9:.1f} GB held back: forecast "
        f"{as_range(forecast.samples_per_second)}, bound by {forecast.formats[0].bound}; "
        f"measured {rates} samples/s",
        flush=True,
    )


def main(folder: Path, papers: int, dtype: str, gigabytes: float) -> None:
    if not folder.exists():
        rgat_bench.generate(folder, shape="full", papers=papers, feature_dtype=dtype)
    rgat_bench.prepare(folder, feature_dtype=dtype)
    for memory in (None, gigabytes):
        trial(folder, papers, dtype, memory)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], float(sys.argv[4]))
