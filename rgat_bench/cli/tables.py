"""The results of `bench` and `tune`, as text."""

import shlex
from collections.abc import Sequence
from statistics import median

from rgat_bench.settings import flag
from rgat_bench.tools.bench_result import BenchResult, BenchRow
from rgat_bench.tools.tuned import TuneResult


def bench_table(result: BenchResult) -> str:
    ceilings, system = result.ceilings, result.system
    rates = (f"{rate / 1e9:,.0f} in {d}" for d, rate in ceilings.operations_per_second.items())
    needs = (f"{w.operations / 1e9:.3g} at batch {batch:,}" for batch, w in ceilings.work.items())
    return "\n".join(
        [
            f"{system.get('gpu', system['cpu'])}, {system['cores']} cores; "
            f"median of {result.args['repeats']} interleaved {result.args['scenario']} runs",
            _table([_bench_cells(row) for row in result.rows]),
            f"Matrix ceiling, G operations/s: {', '.join(rates)}. "
            f"Memory ceiling: {ceilings.bytes_per_second / 1e9:,.0f} GB/s.",
            f"G operations that a sample needs: {', '.join(needs)}.",
            f"Saved in {result.args['output']}",
        ]
    )


def tune_table(result: TuneResult) -> str:
    rows = [
        {name.replace("_", " "): f"{value:,}" for name, value in trial.options.items()}
        | {
            "samples/s": _number(trial.samples_per_second, ",.1f"),
            "memory GB": _gigabytes(trial.peak_memory_bytes),
            "": trial.problem or "",
        }
        for trial in result.trials
    ]
    best = " ".join(f"{flag(name)} {result.options[name]}" for name in result.trials[0].options)
    use = f"--tuned {shlex.quote(str(result.folder))}"
    return (
        f"{_table(rows)}\nBest: {best}, {result.samples_per_second:,.1f} samples/s. Run with {use}"
    )


def _bench_cells(row: BenchRow) -> dict[str, str]:
    rates, stages = row.samples_per_second, row.stage_shares or {}
    return {
        "backend": row.backend,
        "dtype": row.dtype or "",
        "batch": f"{row.batch:,}",
        "samples/s": f"{row.median:,.1f}",
        "spread": f"{(max(rates) - min(rates)) / row.median:.0%}",
        "p90 ms": f"{1e3 * median(row.latency_90):,.2f}" if row.latency_90 else "",
        "speed-up": f"{row.speedup:.1f}x" if row.speedup else "",
        "memory GB": _gigabytes(row.peak_memory_bytes),
        "GPU GB": _gigabytes(row.peak_gpu_memory_bytes),
        "of matrix": _number(row.matrix_share, ".0%"),
        "of memory": _number(row.memory_share, ".0%"),
        "time": ", ".join(f"{name} {share:.0%}" for name, share in stages.items()),
    }


def _table(rows: Sequence[dict[str, str]]) -> str:
    """Never wrapped, so that it survives a pipe. The last column is prose."""
    *numbers, prose = rows[0]
    widths = {name: max(len(row[name]) for row in rows) for name in numbers}
    lines = (
        [row[name].rjust(max(width, len(name))) for name, width in widths.items() if width]
        + [row[prose]]
        for row in [{name: name for name in rows[0]}, *rows]
    )
    return "\n".join("  ".join(cells).rstrip() for cells in lines)


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _gigabytes(count: int | None) -> str:
    return _number(count and count / 1e9, ".2f")
