"""Defines the options for LoadGen's load and mode."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from rgat_bench.options.settings import DEFAULT_BATCH_SIZE, BatchSize, Settings, option

Scenario = Literal["Offline", "Server", "SingleStream", "MultiStream"]
_Count = Annotated[int, Field(gt=0, lt=2**40)]
Amount = Annotated[float, Field(gt=0, lt=1e9)]


class LoadSettings(Settings):
    heading = "load"

    scenario: Scenario = option("Offline", "LoadGen's scenario")
    max_batchsize: BatchSize | None = option(
        None, f"the maximum batch size (default: {DEFAULT_BATCH_SIZE}, or every sample if fewer)"
    )
    quick: bool = option(False, "run for only a few seconds")
    time: Amount | None = option(None, "run for this many seconds")
    count: _Count | None = option(None, "run this many queries (in Offline and accuracy, samples)")
    qps: Amount | None = option(
        None, "target throughput for Offline or Server (default: calibrated)"
    )
    max_latency: Amount | None = option(
        None, "Server's latency bound, or a stream scenario's expected latency, in seconds"
    )
    samples_per_query: _Count | None = option(None, "MultiStream's query size (default: 8)")
    performance_sample_count: _Count | None = option(
        None, "how many distinct samples a performance run draws on (default: all)"
    )
    user_conf: Path | None = option(None, "LoadGen settings (default: ./user.conf if present)")
    debug: bool = option(False, "write LoadGen's trace, and show tracebacks")


class ModeSettings(Settings):
    heading = "mode"

    accuracy: bool = option(False, "answer every sample once and score the answers")
    find_peak_performance: bool = option(
        False, "search for Server's highest sustainable throughput"
    )
    audit_conf: Path | None = option(
        None, "a compliance test's settings (default: ./audit.config if present)"
    )
