"""Formats the results of `bench` and `tune` as text tables."""

import io
import shlex
from collections.abc import Sequence

from rgat_bench.analysis.bench_result import BenchResult
from rgat_bench.runtime.tuned import TuneResult

_UNLIMITED_WIDTH = 1_000_000


def bench_table(result: BenchResult) -> str:
    ceilings, system = result.ceilings, result.system
    rates = (f"{rate / 1e9:,.0f} in {d}" for d, rate in ceilings.operations_per_second.items())
    return "\n".join(
        [
            f"{system.get('gpu', system['cpu'])}, {system['cores']} cores; "
            f"median of {result.args['repeats']} interleaved {result.args['scenario']} runs",
            *result.describe_inputs(),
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
    """Returns plain, unwrapped text. Empty columns are left out, except the last, which is text."""
    from rich.console import Console  # --help does not need rich
    from rich.table import Column, Table

    *numbers, note = rows[0]
    numbers = [name for name in numbers if any(row[name] for row in rows)]
    columns = [*(Column(name, justify="right") for name in numbers), Column(note)]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(row[name] for name in [*numbers, note]))
    text = io.StringIO()
    Console(
        file=text,
        width=_UNLIMITED_WIDTH,
        force_terminal=False,  # or else FORCE_COLOR with TERM=dumb would wrap at 80 columns
        force_jupyter=False,
        color_system=None,
        markup=False,
        emoji=False,
    ).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
