"""Whole runs on the real LoadGen."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from rgat_bench import IGBH, RunError, generate, report, run, train
from rgat_bench.harness.accuracy_log import read_answers
from rgat_bench.host.limits import usable_cores
from tests.support import batches, cpu_and_gpu

OUTPUT = Path("output")


def summary():
    return (OUTPUT / "mlperf_log_summary.txt").read_text()


def assert_reduced_precision_keeps_99_percent(fp32, **options):
    for dtype in ("bf16", "int8"):
        reduced = run(**options, accuracy=True, dtype=dtype, feature_dtype=dtype).accuracy_results
        assert reduced.accuracy >= 0.99 * fp32.accuracy


@cpu_and_gpu
@pytest.mark.parametrize("backend", ["fused", "pyg"])
def test_the_golden_case_scores_48_of_64(golden, backend, device):
    run(**golden.options, backend=backend, device=device, accuracy=True, max_batchsize=7)
    assert (OUTPUT / "accuracy.txt").read_text().startswith("accuracy=75.000%, good=48, total=64\n")
    indices, classes = read_answers(OUTPUT / "mlperf_log_accuracy.json")
    assert classes.dtype == "<i8"
    assert classes.tolist() == golden.logits.argmax(1)[indices].tolist()
    assert json.loads((OUTPUT / "results.json").read_text())["accuracy_results"]["accuracy"] == 0.75


@pytest.mark.slow
def test_rgat_trained_on_acm_scores_88_percent(shared):
    acm = {"dataset": "acm", "dataset_path": shared / "data/acm", "device": "cpu"}
    train(**acm, output="acm.pt", hidden=64)
    score = run(**acm, model_path="acm.pt", accuracy=True).accuracy_results
    assert score.total == 2118
    assert score.accuracy >= 0.88
    assert_reduced_precision_keeps_99_percent(score, **acm, model_path="acm.pt")


@pytest.mark.slow
def test_generated_labels_can_be_learnt(small):
    score = run(**small, accuracy=True, device="cpu").accuracy_results
    assert score.accuracy > 0.6  # chance is 0.25
    assert_reduced_precision_keeps_99_percent(score, **small, device="cpu")


@pytest.mark.slow
def test_reduced_precision_copes_with_skewed_features_of_uneven_scale():
    """int8 flips 1% of the answers either way, so it takes many samples to see a loss of 1%."""
    folder = generate(output="graph", scale=0.16, features=96, classes=8, validation=8000)
    rng = np.random.default_rng(0)
    for file in sorted(folder.glob("*/node_feat.npy")):
        rows = np.load(file)
        scales = np.exp(0.7 * rng.standard_normal((len(rows), 1), np.float32))
        np.save(file, np.expm1(rows / 2) * scales)
    options = {"dataset_path": "graph", "num_classes": 19, "device": "cpu"}
    train(**options, output="skewed.pt", hidden=32, epochs=2, learning_rate=0.01)
    score = run(**options, model_path="skewed.pt", accuracy=True).accuracy_results
    assert 0.35 < score.accuracy < 0.99  # chance is 0.125, and many answers are close calls
    assert_reduced_precision_keeps_99_percent(score, **options, model_path="skewed.pt")


@pytest.mark.parametrize("scenario", ["Offline", "Server", "SingleStream", "MultiStream"])
@pytest.mark.slow
def test_each_answer_reaches_its_own_query(small, scenario):
    options = {"backend": "tests.plugins:Overlapping", "max_batchsize": 3, "accuracy": True}
    result = run(**small, **options, scenario=scenario)
    indices, classes = read_answers(OUTPUT / "mlperf_log_accuracy.json")
    assert set(indices) == set(range(200))
    assert classes.tolist() == IGBH(small["dataset_path"]).query_nodes[indices].tolist()
    assert classes.max() > 255
    assert result.valid


@pytest.mark.parametrize("scenario", ["Offline", "Server", "SingleStream", "MultiStream"])
@pytest.mark.slow
def test_with_no_target_a_run_is_valid(small, scenario):
    Path("user.conf").write_text("*.*.min_duration = 1500\n*.Offline.min_query_count = 1")
    bound = {"max_latency": 2} if scenario == "Server" else {}  # a busy machine may stall
    result = run(**small, backend="tests.plugins:Echo", scenario=scenario, **bound)
    assert "Result is : VALID" in summary()
    assert result.valid
    assert result.loadgen["min_duration_ms"] == 1500


def test_the_result_is_loadgens_own_figure(small):
    result = run(**small, count=600)
    assert f"Samples per second: {result.performance.samples_per_second:g}\n" in summary()
    assert result.loadgen["samples_per_query"] == 600
    assert set(result.stage_seconds) >= {"sample", "respond"}
    saved = json.loads((OUTPUT / "results.json").read_text())
    assert saved.keys() >= {"runtime", "version", "time", "args", "cmdline"}
    assert (saved["args"]["max_batchsize"], saved["args"]["fanouts"]) == (200, [15, 10, 5])
    assert "the graph is generated" in saved["not_submittable"]


def test_offline_neither_sorts_nor_merges_and_issues_samples_equally(small):
    Path("user.conf").write_text("*.*.min_duration = 0\n*.*.min_query_count = 500")
    run(**small, backend="tests.plugins:Echo", max_batchsize=256)
    timed = batches()[-3:]
    assert [len(batch) for batch in timed] == [256, 256, 88]
    assert set(Counter(np.concatenate(timed)).values()) == {3}
    assert timed[0] != sorted(timed[0])


@pytest.mark.slow
def test_fresh_draws_repeat_for_one_seed_whichever_worker_takes_a_batch(small):
    def answers(**options):
        run(**small | {"model_path": None}, **common, **options)
        indices, classes = read_answers(OUTPUT / "mlperf_log_accuracy.json")
        return classes[indices.argsort()].tolist()

    common = {"random_weights": True, "accuracy": True, "device": "cpu", "max_batchsize": 10}
    fresh = answers(draws="fresh")
    assert fresh == answers(draws="fresh", workers=min(2, usable_cores()))
    assert fresh != answers(draws="fixed")


def test_servers_batches_grow_with_the_load(small):
    options = {"scenario": "Server", "qps": 2000, "max_latency": 5, "count": 1000}
    assert run(**small, backend="tests.plugins:Sleepy", max_batchsize=32, **options).valid
    sizes = [len(batch) for batch in batches()]
    assert 5 < max(sizes[-10:]) <= max(sizes) <= 32


@pytest.mark.slow
def test_server_warms_up_on_what_arrives_within_its_bound(small):
    run(**small, backend="tests.plugins:Echo", scenario="Server", qps=400, max_latency=2, count=200)
    assert max(map(len, batches())) == 200
    for count, burst in [(60, 50), (10, 10)]:
        Path("batches.txt").unlink()
        load = {"qps": 50, "max_latency": 1, "count": count}
        run(**small, backend="tests.plugins:Echo", scenario="Server", **load)
        assert max(map(len, batches())) == burst


@pytest.mark.slow
@pytest.mark.parametrize("first_rate", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_find_peak_ends_with_a_valid_run_from_above_or_below(small, first_rate):
    Path("user.conf").write_text("*.*.min_duration = 400\n*.*.sample_concatenate_permutation = 0")
    options = {"scenario": "Server", "find_peak_performance": True, "max_latency": 0.2}
    result = run(
        **small, backend="tests.plugins:Sleepy", max_batchsize=4, qps=first_rate, **options
    )
    assert (result.mode, result.valid) == ("find-peak", True)
    assert "Result is : VALID" in (OUTPUT / "mlperf_log_summary.txt").read_text()
    peak = f"a peak of {result.performance.samples_per_second:,.1f} samples/s"
    assert peak in report(OUTPUT).with_suffix(".md").read_text()
    assert result.loadgen["target_latency_ns"] == 2 * 10**8


@pytest.mark.slow
def test_a_run_that_keeps_outpacing_its_measured_target_ends_valid(small, caplog):
    caplog.set_level("INFO", "rgat_bench")
    assert run(**small, backend="tests.plugins:SpeedsUp", time=1).valid
    assert "ended early" in caplog.text


@pytest.mark.slow
def test_a_run_that_is_a_third_faster_than_its_short_trial_is_not_repeated(small, caplog):
    caplog.set_level("INFO", "rgat_bench")
    assert run(**small, backend="tests.plugins:SpeedsUpALittle", time=2).valid
    assert "ended early" not in caplog.text


def test_too_low_a_given_target_is_invalid_and_says_why(small):
    result = run(**small, backend="null", qps=10, time=5)
    assert not result.valid
    assert "Increase expected QPS" in result.invalid_reasons[0]


def test_a_stray_audit_config_is_honoured_and_recorded(small, caplog):
    text = "\ufeff*.*.mode=2\r\n*.*.performance_issue_same=1\r\n*.*.performance_issue_same_index=3"
    Path("audit.config").write_text(text)
    result = run(**small, backend="tests.plugins:Echo", count=50, accuracy=True)
    assert (result.mode, len(result.audit)) == ("performance", 3)
    assert len(set(batches()[-1])) == 1
    assert "audit.config" in caplog.text
    assert "Found Audit Config" in (OUTPUT / "mlperf_log_detail.txt").read_text()


def test_an_earlier_run_is_kept_apart_whether_the_next_one_ends_or_fails(small):
    run(**small, backend="null", accuracy=True)
    (OUTPUT / "notes.txt").write_text("mine")
    first = (OUTPUT / "accuracy.txt").read_text()
    run(**small, backend="null", count=10)
    assert not (OUTPUT / "accuracy.txt").exists()
    with pytest.raises(RunError):
        run(**small, backend="tests.plugins:Raises", max_batchsize=2, count=100)
    assert {file.name for file in OUTPUT.iterdir()} == {"notes.txt", "previous"}
    assert [file.read_text() for file in OUTPUT.glob("previous/*/accuracy.txt")] == [first]
    assert len(list(OUTPUT.glob("previous/*/results.json"))) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int8", "scenario": "SingleStream"},
        pytest.param({"workers": min(2, usable_cores())}, marks=pytest.mark.slow),
        pytest.param({"backend": "static", "pack_seeds": 4}, marks=pytest.mark.slow),
        pytest.param({"dataset_path": None, "model_path": None}, marks=pytest.mark.slow, id="demo"),
    ],
)
def test_a_results_args_repeat_its_run(small, options):
    first = run(**small | options, count=64, device="cpu")
    again = run(**first.args)
    assert (again.args, again.demo, again.loadgen) == (first.args, first.demo, first.loadgen)
