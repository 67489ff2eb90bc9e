"""The `bench` command."""

from typing import Any

from rgat_bench.analysis.bench_result import BENCH_FILE, BenchResult
from rgat_bench.analysis.bench_settings import BenchSettings
from rgat_bench.analysis.benchmarking import benchmark
from rgat_bench.keywords import takes_options
from rgat_bench.runtime.output import publish_texts


@takes_options(BenchSettings, "dataset_path")
def bench(**options: Any) -> BenchResult:
    """Compares backends and their settings, or draws load curves, and saves `bench.json`."""
    settings = BenchSettings.of(options)
    result = benchmark(settings)
    publish_texts({BENCH_FILE: result.model_dump_json(indent=2)}, settings.output)
    return result
