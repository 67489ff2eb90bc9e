"""The forecast's parts are checked here. `benchmarks/forecast_trial.py` checks its rates."""

import json
import re
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

from rgat_bench import IGBH, doctor, generate, report
from rgat_bench.analysis.forecasting.estimates import PAGE_BYTES, Region, miss_rates, reads_on
from rgat_bench.analysis.forecasting.probes import ProbeGraph
from rgat_bench.analysis.forecasting.result import Effort
from rgat_bench.cli.main import main
from rgat_bench.datasets.generated.recipe import Footprint
from tests.support import ROOT


@pytest.mark.parametrize("skew", [0, 0.6])
def test_miss_rates_are_those_of_a_simulated_cache(skew):
    rng, sizes, touches, capacity = np.random.default_rng(0), (6000, 500), (3, 1), 2000
    cache, misses = OrderedDict(), ([], [])
    weights = [np.diff(np.arange(1, size + 2) ** (1 - skew)) for size in sizes]
    reads = [
        rng.choice(len(w), (20_000, n), p=w / w.sum())
        for w, n in zip(weights, touches, strict=True)
    ]
    for sample in zip(*reads, strict=True):
        for region, page in ((n, page) for n, pages in enumerate(sample) for page in pages):
            misses[region].append(not cache.pop((region, page), False))
            cache[region, page] = True
            if len(cache) > capacity:
                cache.popitem(last=False)
    regions = [Region(size * PAGE_BYTES, n) for size, n in zip(sizes, touches, strict=True)]
    expected = [np.mean(each[len(each) // 2 :]) for each in misses]
    assert miss_rates(regions, capacity * PAGE_BYTES, skew) == pytest.approx(expected, abs=0.02)
    assert miss_rates(regions, 6500 * PAGE_BYTES, skew) == [0, 0]


def test_the_size_of_a_graph_is_that_of_its_prepared_store():
    graph = IGBH(generate("graph", shape="full", papers=20_000, features=1)).graph
    stored = sum(array.nbytes for adjacency in graph.adjacency.values() for array in adjacency)
    assert Footprint(20_000).graph_bytes == pytest.approx(stored, rel=0.001)


def test_doctor_and_the_docs_give_the_forecasts_sizes():
    detail = {check.name: check.detail for check in doctor()}["memory for IGBH-full"]
    page = (ROOT / "docs/forecast.md").read_text()
    for dtype in ("fp32", "bf16", "int8"):
        needed = f"{Footprint().memory_bytes(dtype) / 1e9:,.0f}"
        assert f"{needed} GB in {dtype}" in detail
        assert re.search(rf"\| {dtype}.*\| {needed} \|", page)


@pytest.mark.slow
def test_the_rows_of_a_sample_are_foreseen_from_a_graph_ten_times_smaller():
    small, large = ProbeGraph(Path("small"), 50_000), ProbeGraph(Path("large"), 500_000)
    fewest, most = reads_on(large.papers, small, batch=256)
    assert small.reads(256).rows < fewest.rows < large.reads(256).rows < 1.05 * most.rows


@pytest.mark.slow
def test_the_command_gives_a_range_for_each_format(monkeypatch, capsys):
    monkeypatch.setattr("rgat_bench.tools.forecast.EFFORT", Effort(5000, 5000, 32, 1 << 25, 0.01))
    arguments = ["--device", "cpu", "--dtype", "int8", "--max-batchsize", "16", "--memory", "700"]
    assert main(["forecast", *arguments, "--disk", "disk", "--output", "seen"]) == 0
    saved, printed = json.loads(Path("seen/forecast.json").read_text()), capsys.readouterr().out
    given, *others = saved["formats"]
    assert (given["dtype"], given["feature_dtype"]) == ("int8", "fp32")
    low, high = saved["samples_per_second"]
    assert 0 < low < high == given["samples_per_second"][1]
    assert {each["dtype"]: each["fits"] for each in others} == {
        "fp32": False, "bf16": False, "fp16": False, "int8": True,
    }  # fmt: skip
    assert others[-1]["bound"] != "disk"
    assert printed.startswith("An estimate")
    assert max(map(len, printed.splitlines())) <= 100
    assert not list(Path("disk").iterdir())
    assert "An estimate" in report("seen").read_text()
