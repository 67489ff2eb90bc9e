"""Sets `forecast` against real runs.

Usage: python benchmarks/forecast_trial.py FOLDER PAPERS DTYPE BATCH [GB]

With GB, the runs have only that much free memory, because this program holds the rest. That needs
Linux without swap.
"""

import math
import sys
from pathlib import Path

import numpy as np
import psutil

import rgat_bench
from rgat_bench.records.results import as_range
from rgat_bench.tools import forecast as command

_SECONDS = 25


def main(folder: Path, papers: int, dtype: str, batch: int, gigabytes: float | None = None) -> None:
    if not folder.exists():
        rgat_bench.generate(folder, shape="full", papers=papers, feature_dtype=dtype)
    rgat_bench.prepare(folder, feature_dtype=dtype)
    settings = {"dtype": dtype, "feature_dtype": dtype, "max_batchsize": batch, "device": "cpu"}
    settings["output"] = folder / "output"
    command.EFFORT = command.EFFORT._replace(other_formats=False)
    forecast = rgat_bench.forecast(papers=papers, memory=gigabytes, disk=folder, **settings)
    rates = forecast.samples_per_second
    print(
        f"Forecast: {as_range(rates)} samples/s, bound by {forecast.formats[0].bound}", flush=True
    )

    surplus = psutil.virtual_memory().available - 1e9 * gigabytes if gigabytes else 0
    held = np.ones(int(surplus), np.uint8)
    count = 2 * batch * math.ceil(_SECONDS * math.sqrt(math.prod(rates)) / (2 * batch))
    for seed in range(2):  # other draws keep the second run from finding the first's rows cached
        result = rgat_bench.run(folder, random_weights=True, count=count, seed=seed, **settings)
        print(f"With {held.nbytes / 1e9:.1f} GB held back: {result}", flush=True)


if __name__ == "__main__":
    path, papers, dtype, batch, *memory = sys.argv[1:]
    main(Path(path), int(papers), dtype, int(batch), *map(float, memory))
