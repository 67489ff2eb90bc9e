"""Where a run's time went: the stages, and the trace."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from rgat_bench import run
from rgat_bench.backends.stopwatch import StageSeconds, Stopwatch


@pytest.mark.parametrize("workers", [None, pytest.param(1, marks=pytest.mark.slow)])
def test_time_outside_a_stopwatch_is_other(small, workers):
    result = run(
        **small, backend="tests.plugins:Timed", count=40, max_batchsize=10, workers=workers
    )
    assert {"other", "respond"} < set(result.stage_seconds)


def test_a_nested_stage_counts_once(monkeypatch):
    ticks = iter([0, 1, 3, 7])
    clock = SimpleNamespace(monotonic_ns=lambda: next(ticks) * 10**9)
    monkeypatch.setattr("rgat_bench.backends.stopwatch.time", clock)
    with (stopwatch := Stopwatch())("outer"), stopwatch("inner"):
        pass
    assert stopwatch.take() == {"inner": 2, "outer": 5}


def test_the_gpus_time_is_kept_apart_from_the_hosts():
    stopwatch = Stopwatch()
    stopwatch.add("sample", 2)
    stopwatch.add("respond", 1)
    stopwatch.add_gpu_time("infer", 7)
    stopwatch.add_backend_time(5)
    host, gpu = StageSeconds.of(stopwatch.take(), "respond")
    assert (host, gpu) == ({"sample": 2, "respond": 1, "other": 3}, {"infer": 7})


def lies_within(inner, outer):
    return (
        outer["ts"] - 1 <= inner["ts"]
        and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"] + 1
    )


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "fused"},
        {"backend": "tests.plugins:Plain"},
        pytest.param({"backend": "pyg", "workers": 1}, marks=pytest.mark.slow),
        pytest.param({"backend": "dgl"}, marks=pytest.mark.dgl, id="dgl"),
    ],
)
def test_a_trace_nests_relations_in_layers_in_batches(small, options):
    run(**small, **options, count=100, max_batchsize=50, trace=True, device="cpu")
    events = json.loads(Path("output/trace.json").read_text())["traceEvents"]
    batches, stages, layers, relations, operators = (
        [event for event in events if event.get("cat") == kind]
        for kind in ("batch", "stage", "layer", "relation", "cpu_op")
    )
    assert batches[0]["name"].endswith(": 50 samples")
    assert {"layer 0", "layer 1", "layer 2"} <= {event["name"][:7] for event in layers}
    assert "author rev_written_by paper" in {event["name"] for event in relations}
    assert all(any(lies_within(layer, batch) for batch in batches) for layer in layers)
    for relation in relations:
        assert any(lies_within(relation, e) for e in layers if e["tid"] == relation["tid"])
    if ":" not in options["backend"]:
        assert "sample" in {event["name"] for event in stages}
    if options["backend"] != "fused":
        products = [event for event in operators if event["name"] == "aten::mm"]
        inside = [any(lies_within(product, batch) for batch in batches) for product in products]
        assert sum(inside) > 0.9 * len(products) > 0
