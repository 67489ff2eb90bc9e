"""Carries out one LoadGen test: warms up, calibrates the target, runs, and repeats a short run."""

import math
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rgat_bench.harness.loadgen import lg
from rgat_bench.harness.logs import DetailLog
from rgat_bench.harness.monitors import OtherLoad
from rgat_bench.harness.plan import check_memory, planned_samples, planned_seconds
from rgat_bench.harness.rules import MIN_QUERIES, Rules, set_rate
from rgat_bench.harness.runner import Runner
from rgat_bench.harness.targets import REPEAT_MARGINS, calibrate_target, recalibrate_target
from rgat_bench.records.progress import log

_MAX_HALVINGS = 8
_SHARES_OF_PEAK = 1.0, 0.95, 0.9, 0.8, 0.65, 0.5, 0.25, 0.1
_MAX_SECONDS = 10**13  # a timedelta overflows not far above this


class TestOutcome(NamedTuple):
    detail: DetailLog
    other_load: float | None
    """Other programs took this fraction of the CPU time."""


def run_test(runner: Runner, rules: Rules, folder: Path) -> TestOutcome:
    """Writes LoadGen's logs into `folder`."""
    load = rules.load
    test = rules.test_settings()
    warm_up = runner.warm_up(test)
    is_calibrated = calibrate_target(test, rules, runner, warm_up)
    check_memory(test, rules.sample_count)
    if load.scenario == "Server":
        runner.warm_up_for_bursts(test)
    if not rules.mode.find_peak_performance:
        has_rate = is_calibrated and load.scenario == "Offline"
        rate = test.offline_expected_qps if has_rate else warm_up.samples_per_second
        samples = planned_samples(test, rules.sample_count)
        seconds = max(samples / rate, planned_seconds(test, rules.sample_count))
        expected = timedelta(seconds=math.ceil(min(seconds, _MAX_SECONDS)))
        log.info("Expect the run to take about %s.", expected)
    audit = rules.audit_conf if rules.audit_conf.values else None
    attempt = partial(runner.run, test, load.scenario, folder, audit, trace=load.debug)
    other_load = OtherLoad()
    detail = attempt()
    if rules.mode.find_peak_performance:
        return _run_at_peak(test, detail, attempt)
    for margin in REPEAT_MARGINS:
        if load.count or not (is_calibrated and detail.ended_early):
            break
        log.info("The run was faster than measured and ended early; running it again.")
        recalibrate_target(test, detail, margin)
        check_memory(test, rules.sample_count)
        other_load = OtherLoad()
        detail = attempt()
    return TestOutcome(detail, other_load.share())


def _run_at_peak(
    test: lg.TestSettings, search: DetailLog, attempt: Callable[[], DetailLog]
) -> TestOutcome:
    """Ends with a plain run that holds, since a search's log ends with a step that may not."""

    def is_hopeless(detail: DetailLog) -> bool:
        return 1e9 * detail.latencies["min"] > test.server_target_latency_ns

    for _ in range(_MAX_HALVINGS):  # LoadGen searches only upwards from its first rate
        if search.peak or is_hopeless(search):
            break
        rate = test.server_target_qps
        log.info("%.1f samples/s does not hold, so the search starts lower.", rate)
        set_rate(test, min(rate, search.performance().samples_per_second) / 2)
        search = attempt()
    peak = search.peak or test.server_target_qps
    test.mode = lg.TestMode.PerformanceOnly
    test.min_query_count = max(test.min_query_count, MIN_QUERIES["Server"])
    for share in _SHARES_OF_PEAK:
        log.info("Checking that %.1f samples/s holds.", share * peak)
        set_rate(test, share * peak)
        other_load = OtherLoad()
        detail = attempt()
        if not (search.peak and detail.invalid_reasons()) or detail.errors:
            break
    return TestOutcome(detail, other_load.share())
