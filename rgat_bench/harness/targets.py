"""Calibrates the target throughput or latency that LoadGen needs, when the user has given none."""

import math

from rgat_bench.errors import RunError
from rgat_bench.harness.loadgen import lg
from rgat_bench.harness.logs import DetailLog
from rgat_bench.harness.plan import query_size
from rgat_bench.harness.rules import Rules, set_latency, set_rate
from rgat_bench.harness.runner import Runner, WarmUp
from rgat_bench.records.progress import log

_TASK = "Calibrating the target"
# These multiply Offline's target, on top of LoadGen's own 1.1. A run that ends early shows that
# the throughput varies, so each repeat has a wider margin.
REPEAT_MARGINS = 1.25, 2.0
_MAX_TRIAL_SAMPLES = 2_000_000
_SERVER_TRIALS = 8
# MLPerf sets no Server bound for R-GAT, and LoadGen's 10 ms is less than one sample may take.
_MIN_BOUND_SECONDS = 0.1
_BOUND_IN_LATENCIES = 20


def calibrate_target(test: lg.TestSettings, rules: Rules, runner: Runner, warm_up: WarmUp) -> bool:
    """Sets the missing targets in `test`. Returns whether `recalibrate_target` may correct them."""
    scenario = rules.load.scenario
    rough_rate = warm_up.samples_per_second
    if scenario == "Server":
        _calibrate_server(test, rules, runner, rough_rate)
        return False
    given = rules.rate if scenario == "Offline" else rules.latency
    is_tuned = rules.is_tuned and scenario == "Offline" and not rules.load.qps
    if (
        (given and not is_tuned)
        or not test.min_duration_ms
        or test.mode == lg.TestMode.AccuracyOnly
    ):
        return False
    trial = trial_settings(rules)
    count = min(rough_rate * _trial_seconds(test), _MAX_TRIAL_SAMPLES) / query_size(test)
    # The trial has whole batches, and enough of them to keep every backend thread busy.
    step = warm_up.batch_size * runner.system.concurrency if scenario == "Offline" else 16
    trial.min_query_count = step * math.ceil(count / step)
    measured = runner.trial(trial, _TASK)
    if not given or measured.performance().samples_per_second > given:
        recalibrate_target(test, measured, _first_margin(test))
    return True


def recalibrate_target(test: lg.TestSettings, earlier: DetailLog, margin: float) -> None:
    """Sets the target from an earlier test's throughput or median latency."""
    if test.scenario == lg.TestScenario.Offline:
        set_rate(test, margin * earlier["result_samples_per_second"])
    else:
        set_latency(test, earlier.latencies["50"])


def _calibrate_server(
    test: lg.TestSettings, rules: Rules, runner: Runner, rough_rate: float
) -> None:
    """Finds a rate that meets the bound with headroom. `--find-peak-performance` finds the peak."""
    bound = rules.latency or max(_MIN_BOUND_SECONDS, round(_BOUND_IN_LATENCIES / rough_rate, 1))
    set_latency(test, bound)
    if rules.rate:
        return
    rate = rough_rate / 2
    if test.mode == lg.TestMode.AccuracyOnly:
        set_rate(test, rate)
        return
    for _ in range(_SERVER_TRIALS):
        trial = trial_settings(rules)
        trial.min_duration_ms = round(1e3 * _trial_seconds(test))
        set_latency(trial, bound)
        set_rate(trial, rate)
        latencies = runner.trial(trial, _TASK).latencies
        if latencies["99"] < (bound + latencies["min"]) / 2:
            log.info("Server will run at %.1f samples/s within %g ms.", rate, 1e3 * bound)
            set_rate(test, rate)
            return
        if latencies["min"] > bound:
            break
        rate /= 2
    raise RunError(
        f"no rate meets a latency bound of {1e3 * bound:g} ms, since a sample takes "
        f"{1e3 * latencies['min']:.3g} to {1e3 * latencies['max']:.3g} ms: raise --max-latency"
    )


def trial_settings(rules: Rules) -> lg.TestSettings:
    trial = rules.test_settings()
    trial.mode = lg.TestMode.PerformanceOnly
    trial.min_duration_ms = trial.max_duration_ms = trial.max_query_count = 0
    trial.min_query_count = 8
    trial.sample_concatenate_permutation = False
    return trial


def _trial_seconds(test: lg.TestSettings) -> float:
    return min(max(test.min_duration_ms / 1e3 / 30, 1.0), 20.0)


def _first_margin(test: lg.TestSettings) -> float:
    """Returns 1.5 for a 1 s trial and 1.19 for a 20 s one, since a short trial is noisier."""
    return 1.1 + 0.4 / math.sqrt(_trial_seconds(test))
