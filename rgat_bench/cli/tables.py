"""Formats the results of `bench` and `tune` as text tables."""

import shlex
from collections.abc import Sequence

from rgat_bench.analysis.bench_result import BenchResult
from rgat_bench.runtime.tuned import TuneResult


def bench_table(result: BenchResult) -> str:
    ceilings, system = result.ceilings, result.system
    rates = (f"{rate / 1e9:,.0f} in {d}" for d, rate in ceilings.operations_per_second.items())
    return "\n".join(
        [
            f"{system.get('gpu', system['cpu'])}, {system['cores']} cores; "
            f"median of {result.args['repeats']} interleaved {result.args['scenario']} runs",
            _table([row.cells() for row in result.rows]),
            f"Matrix ceiling, G operations/s: {', '.join(rates)}. "
            f"Memory ceiling: {ceilings.bytes_per_second / 1e9:,.0f} GB/s.",
            *ceilings.describe_work(),
            f"Saved in {result.args['output']}",
        ]
    )


def tune_table(result: TuneResult) -> str:
    table = _table([trial.cells() for trial in result.trials])
    return f"{table}\nBest: {result.best()}. Run with --tuned {shlex.quote(str(result.folder))}"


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
