"""Builds LoadGen's settings from MLPerf's rules, then user.conf, the flags and an audit file."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from rgat_bench.errors import InputError
from rgat_bench.harness.conf import Conf
from rgat_bench.harness.loadgen import lg
from rgat_bench.harness.plan import check_memory, loaded_samples
from rgat_bench.harness.settings import LoadSettings, ModeSettings
from rgat_bench.options.settings import flag
from rgat_bench.records.progress import log

_QUICK_SECONDS = 5
_MAX_PLAUSIBLE_LATENCY = 15
# With fewer queries, LoadGen's early stopping cannot bound the scenario's percentile.
MIN_QUERIES = {"Offline": 1, "SingleStream": 64, "MultiStream": 662, "Server": 662}
_SCENARIO_FLAGS = {
    "qps": ("Offline", "Server"),
    "max_latency": ("Server", "SingleStream", "MultiStream"),
    "samples_per_query": ("MultiStream",),
}
_PERFORMANCE_FLAGS = ("time", "quick")


@dataclass(frozen=True, kw_only=True)
class Rules:
    model_name: str
    load: LoadSettings
    mode: ModeSettings
    user_conf: Conf
    audit_conf: Conf
    sample_count: int
    is_demo: bool = False
    is_tuned: bool = False
    """`tune` wrote `user_conf`, so the code or the machine may have outgrown its target."""

    @property
    def rate(self) -> float | None:
        """Returns the target throughput, if the user gave one."""
        return self.load.qps or self._from_user_conf("target_qps")

    @property
    def latency(self) -> float | None:
        """Returns the target latency in seconds, if the user gave one."""
        milliseconds = self._from_user_conf("target_latency")
        return self.load.max_latency or (milliseconds and milliseconds / 1e3)

    def test_settings(self) -> lg.TestSettings:
        """Builds a new settings object, which the caller may modify."""
        load = self.load
        test = lg.TestSettings()
        test.scenario = getattr(lg.TestScenario, load.scenario)
        # Conf types 0 (built-in rules) and 2 can be loaded repeatedly. Loading type 1 (user.conf)
        # a second time would drop MLPerf's rules.
        test.FromConfig("", self.model_name, load.scenario, 0)
        if self.is_demo:
            self._shorten(test, _QUICK_SECONDS)
        self._apply(self.user_conf, self.model_name, test)
        self._apply_flags(test)
        self._apply(self.audit_conf, "*", test)
        count = self.sample_count
        test.accuracy_sample_count_override = min(
            test.accuracy_sample_count_override or count, count
        )
        # This may exceed a small dataset, as MLPerf's checker requires; LoadGen loads what exists.
        test.performance_sample_count_override = test.performance_sample_count_override or count
        return test

    def is_accuracy_run(self) -> bool:
        return self.test_settings().mode == lg.TestMode.AccuracyOnly

    def check(self, batches_share_work: bool = True) -> None:
        load = self.load
        test = self.test_settings()
        for name, scenarios in _SCENARIO_FLAGS.items():
            if getattr(load, name) and load.scenario not in scenarios:
                log.warning("%s has no effect in %s.", flag(name), load.scenario)
        for name in _PERFORMANCE_FLAGS:
            if getattr(load, name) and test.mode == lg.TestMode.AccuracyOnly:
                log.warning("%s has no effect on an accuracy run; --count does.", flag(name))
        if (load.max_latency or 0) > _MAX_PLAUSIBLE_LATENCY:
            log.warning("--max-latency is in seconds, so this is %g s.", load.max_latency)
        if (load.performance_sample_count or 0) > self.sample_count:
            raise InputError(
                f"--performance-sample-count is above the {self.sample_count:,} samples"
            )
        if test.mode not in (lg.TestMode.PerformanceOnly, lg.TestMode.AccuracyOnly) and (
            not self.mode.find_peak_performance
        ):
            raise InputError("a conf file's mode must be 1 (accuracy) or 2 (performance)")
        loaded = loaded_samples(test, self.sample_count)
        is_timed_offline = load.scenario == "Offline" and test.mode == lg.TestMode.PerformanceOnly
        if is_timed_offline and batches_share_work and (load.max_batchsize or 0) > loaded:
            log.warning(
                "A batch of %d repeats some of the %d samples, and repeats share their work, so "
                "its throughput is higher than a larger dataset would give.",
                load.max_batchsize,
                loaded,
            )
        if test.performance_issue_same and test.performance_issue_same_index >= loaded:
            raise InputError(f"performance_issue_same_index must be below the {loaded:,} samples")
        if not test.multi_stream_samples_per_query:
            raise InputError("samples_per_query cannot be 0")
        if load.scenario == "Offline" and not (test.min_query_count or test.min_duration_ms):
            raise InputError("min_query_count and min_duration cannot both be 0")
        check_memory(test, self.sample_count)

    def _from_user_conf(self, key: str) -> float | None:
        return self.user_conf.get(self.model_name, self.load.scenario, key)

    def _apply(self, conf: Conf, model: str, test: lg.TestSettings) -> None:
        with TemporaryDirectory() as scratch:
            test.FromConfig(conf.write(Path(scratch) / "conf"), model, self.load.scenario, 2)

    def _apply_flags(self, test: lg.TestSettings) -> None:
        load = self.load
        if load.quick or load.time or load.count:
            self._shorten(test, load.time or (0 if load.count else _QUICK_SECONDS))
        if load.count:
            test.min_query_count = test.accuracy_sample_count_override = load.count
        # Server's schedule ends by itself, and LoadGen would count reaching a limit as an error.
        if load.scenario != "Server" and (load.time or load.count):
            test.max_duration_ms = test.min_duration_ms
            test.max_query_count = load.count or 0
        if self.mode.accuracy:
            test.mode = lg.TestMode.AccuracyOnly
        if self.mode.find_peak_performance:
            test.mode = lg.TestMode.FindPeakPerformance
            test.server_find_peak_qps_decimals_of_precision = 0
        if load.samples_per_query:
            test.multi_stream_samples_per_query = load.samples_per_query
        if load.performance_sample_count:
            test.performance_sample_count_override = load.performance_sample_count
        if self.rate:
            set_rate(test, self.rate)
        if self.latency:
            set_latency(test, self.latency)

    def _shorten(self, test: lg.TestSettings, seconds: float) -> None:
        test.min_duration_ms = round(1e3 * seconds)
        test.min_query_count = MIN_QUERIES[self.load.scenario]
        # Issuing all samples equally often would round the run up to a whole pass over the dataset.
        test.sample_concatenate_permutation = False


def set_rate(test: lg.TestSettings, samples_per_second: float) -> None:
    test.offline_expected_qps = test.server_target_qps = samples_per_second


def set_latency(test: lg.TestSettings, seconds: float) -> None:
    nanoseconds = max(1, round(1e9 * seconds))
    if test.scenario == lg.TestScenario.Server:
        test.server_target_latency_ns = nanoseconds
    else:
        test.single_stream_expected_latency_ns = test.multi_stream_expected_latency_ns = nanoseconds
