"""Measures Server's latency at one rate after another, on a backend that is loaded once."""

import math
from collections.abc import Sequence

from rgat_bench.harness.loadgen import lg
from rgat_bench.harness.plan import check_memory
from rgat_bench.harness.result import LoadPoint
from rgat_bench.harness.rules import Rules, set_latency, set_rate
from rgat_bench.harness.runner import Runner
from rgat_bench.harness.targets import trial_settings

_SHARES_OF_CAPACITY = (0.1, 0.3, 0.5, 0.7, 0.85, 1.0)
_BISECTIONS, _MAX_HALVINGS = 3, 5
_MAX_QUERIES = 1_000_000  # LoadGen keeps a record of each


def offline_rate(runner: Runner, rules: Rules, seconds: float) -> float:
    """Warms up, and returns the throughput of full batches over about this long."""
    test = trial_settings(rules)
    test.scenario = lg.TestScenario.Offline
    test.min_query_count = runner.system.max_batchsize
    step = runner.system.max_batchsize * runner.system.concurrency
    wanted = min(runner.warm_up(test).samples_per_second * seconds, _MAX_QUERIES)
    test.min_query_count = step * math.ceil(wanted / step)
    return runner.trial(test, "Measuring the throughput").performance().samples_per_second


class LoadSweep:
    def __init__(self, runner: Runner, rules: Rules, bound: float, seconds: float) -> None:
        self._runner = runner
        self._rules = rules
        self._bound = bound
        self._seconds = seconds
        self.capacity = offline_rate(runner, rules, seconds)
        self._points: list[LoadPoint] = []
        self._client_limits = {math.inf: runner.client_limit}

    @property
    def client_limit(self) -> str | None:
        """Says whether the client was the limit at the lowest rate that failed, or at capacity."""
        failed = (p.rate for p in self._points if not p.holds and p.rate < self.capacity)
        # Bursts reach a limit of the client at rates well below the one that it sets.
        at_capacity = self._client_limits[math.inf] if any(p.holds for p in self._points) else None
        return self._client_limits[min(failed, default=math.inf)] or at_capacity

    def points(self, rates: Sequence[float] | None) -> list[LoadPoint]:
        """Measures the given rates, or else searches for the highest that holds."""
        if rates:
            for rate in sorted(set(rates)):
                self._holds(rate)
        else:
            self._search()
        return sorted(self._points, key=lambda point: point.rate)

    def _search(self) -> None:
        low = high = 0.0
        for rate in (share * self.capacity for share in _SHARES_OF_CAPACITY):
            if not self._holds(rate):
                high = rate
                break
            low = rate
        for _ in range(_MAX_HALVINGS):
            if low or self._points[-1].fastest > self._bound:
                break
            low, high = (high / 2, high) if self._holds(high / 2) else (0, high / 2)
        if not (low and high):
            return
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if self._holds(middle) else (low, middle)

    def _holds(self, rate: float) -> bool:
        test = trial_settings(self._rules)
        # An overloaded backend takes longer than the test, so the test is shortened to match.
        seconds = min(self._seconds, self._seconds * self.capacity / rate, _MAX_QUERIES / rate)
        test.min_duration_ms = math.ceil(1e3 * seconds)
        set_latency(test, self._bound)
        set_rate(test, rate)
        check_memory(test, self._rules.sample_count)
        detail = self._runner.trial(test, f"Serving {rate:,.0f} samples/s")
        self._client_limits[rate] = self._runner.client_limit
        latencies = detail.latencies
        point = LoadPoint(
            rate=rate,
            queries=detail["result_query_count"],
            fastest=latencies["min"],
            p50=latencies["50"],
            p99=latencies["99"],
            # At its capacity or above, the queue grows for ever, which a short test may not show.
            holds=latencies["99"] <= self._bound and rate < self.capacity,
        )
        self._points.append(point)
        return point.holds
