"""Estimates a LoadGen test's samples, duration and memory from its settings."""

from rgat_bench.errors import InputError
from rgat_bench.harness.loadgen import lg
from rgat_bench.host.limits import free_memory

_BYTES_PER_SAMPLE = 200
_BYTES_PER_QUERY = 200


def loaded_samples(test: lg.TestSettings, sample_count: int) -> int:
    return min(test.performance_sample_count_override, sample_count)


def planned_samples(test: lg.TestSettings, sample_count: int) -> int:
    """Returns the minimum number of samples that LoadGen will issue."""
    if test.mode == lg.TestMode.AccuracyOnly:
        return test.accuracy_sample_count_override
    count = test.min_query_count
    if test.scenario == lg.TestScenario.Offline:
        count = max(count, int(1.1 * test.min_duration_ms / 1e3 * test.offline_expected_qps))
    if test.sample_concatenate_permutation:
        count += -count % loaded_samples(test, sample_count)
    return count * query_size(test)


def check_memory(test: lg.TestSettings, sample_count: int) -> None:
    """Refuses a test if the per-sample records that LoadGen builds up front would not fit."""
    samples = planned_samples(test, sample_count)
    free = free_memory()
    needed = samples * _BYTES_PER_SAMPLE
    if test.scenario != lg.TestScenario.Offline:
        size = query_size(test)
        samples = max(samples, size * int(_scheduled_rate(test) * _timed_seconds(test)))
        needed = samples * _BYTES_PER_SAMPLE + samples // size * _BYTES_PER_QUERY
    if needed > free:
        from rich.filesize import decimal  # --help imports this module, and does not need rich

        raise InputError(
            f"LoadGen's records of {samples:,} samples would need {decimal(needed)} and "
            f"{decimal(free)} is free; shorten the run with --time, or lower its target"
        )


def planned_seconds(test: lg.TestSettings, sample_count: int) -> float:
    """Returns how long LoadGen will keep issuing queries, however fast they are answered."""
    if test.scenario == lg.TestScenario.Server:
        paced = planned_samples(test, sample_count) / test.server_target_qps
    else:
        paced = 0
    return max(paced, _timed_seconds(test))


def _timed_seconds(test: lg.TestSettings) -> float:
    is_timed = test.scenario != lg.TestScenario.Offline and test.mode != lg.TestMode.AccuracyOnly
    return test.min_duration_ms / 1e3 if is_timed else 0


def _scheduled_rate(test: lg.TestSettings) -> float:
    """Returns the queries scheduled per second. Stream scenarios get twice the expected rate."""
    if test.scenario == lg.TestScenario.Server:
        return test.server_target_qps
    if test.scenario == lg.TestScenario.MultiStream:
        return 2e9 / test.multi_stream_expected_latency_ns
    return 2e9 / test.single_stream_expected_latency_ns


def query_size(test: lg.TestSettings) -> int:
    """Returns the samples per query. It does not apply to Offline, which has a single query."""
    is_multi = test.scenario == lg.TestScenario.MultiStream
    return test.multi_stream_samples_per_query if is_multi else 1
