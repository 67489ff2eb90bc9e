"""Formats the results of the measuring commands as text that fits 100 columns."""

import io
import shlex
import textwrap
from collections.abc import Iterator, Sequence

from rgat_bench.analysis.bench_result import BenchResult, LoadCurve
from rgat_bench.analysis.compare_result import CompareResult
from rgat_bench.analysis.forecasting.result import ForecastResult
from rgat_bench.runtime.tuned import TuneResult
from rgat_bench.runtime.verification.result import VerifyResult

COLUMNS = 100
_BAR_WIDTH = 30


def bench_table(result: BenchResult) -> str:
    system, args = result.system, result.args
    machine = f"{system.get('gpu', system['cpu'])}, {system['cores']} cores"
    method = f"median of {args['repeats']} interleaved {args['scenario']} runs"
    if result.curves:
        method = f"Server, for about {args['time']:g} s at each rate"
    body = map(_curve, result.curves) if result.curves else _rows(result)
    heading = _wrapped(f"{machine}; {method}", *result.describe_inputs())
    return "\n\n".join([heading, *body, f"Saved in {args['output']}"])


def tune_table(result: TuneResult) -> str:
    best = f"Best: {result.best()}. Run with --tuned {shlex.quote(str(result.folder))}"
    return f"{_table([trial.cells() for trial in result.trials])}\n{_wrapped(best)}"


def verify_table(result: VerifyResult) -> str:
    table = _table([case.cells() for case in result.cases])
    return "\n\n".join([table, _wrapped(*result.notes()), _wrapped(result.headline())])


def compare_table(result: CompareResult) -> str:
    return f"{_table(result.rows())}\n\n{_wrapped(*result.cautions(), result.headline())}"


def forecast_table(result: ForecastResult) -> str:
    return "\n\n".join(
        [
            _wrapped(result.headline(), *result.cautions()),
            _table([each.cells() for each in result.formats]),
            _wrapped("It measured:", *(f"- {fact}" for fact in result.measured)),
            _wrapped("It assumes:", *(f"- {fact}" for fact in result.assumptions)),
        ]
    )


def _rows(result: BenchResult) -> Iterator[str]:
    yield _table([row.speed_cells() for row in result.rows])
    if own := [row for row in result.rows if row.dtype]:
        yield _table([row.cost_cells() for row in own])
        yield _wrapped(*(f"{r.label}, batch {r.batch:,}: {r.describe_time()}" for r in own))
    ceilings = result.ceilings
    rates = (f"{rate / 1e9:,.0f} in {d}" for d, rate in ceilings.operations_per_second.items())
    yield _wrapped(
        f"Matrix ceiling, G operations/s: {', '.join(rates)}. "
        f"Memory ceiling: {ceilings.bytes_per_second / 1e9:,.0f} GB/s.",
        *ceilings.describe_work(),
    )


def _curve(curve: LoadCurve) -> str:
    """Draws each rate's latencies as a bar, which ends at the bound."""

    def bar(median: float, tail: float) -> str:
        solid, whole = (round(_BAR_WIDTH * min(1, each / curve.bound)) for each in (median, tail))
        return ("#" * solid).ljust(whole, "=").ljust(_BAR_WIDTH, ".") + ">|"[tail <= curve.bound]

    legend = f"# p50, = p99, | {1e3 * curve.bound:g} ms"
    rows = [{**point.cells(), legend: bar(point.p50, point.p99)} for point in curve.points]
    rows = [{name: row[name] for name in sorted(row, key=lambda name: not name)} for row in rows]
    facts = f"{curve.label}: {curve.capacity:,.1f} samples/s when they are full"
    if agreement := curve.describe_agreement():
        facts += f"; agreement {agreement}"
    return "\n".join([_wrapped(facts), _table(rows), _wrapped(curve.headline())])


def _wrapped(*paragraphs: str) -> str:
    wrapper = textwrap.TextWrapper(COLUMNS, subsequent_indent="  ", break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, paragraphs))


def _table(rows: Sequence[dict[str, str]]) -> str:
    """Returns plain text without the empty columns. A column without a name is text, and wraps."""
    from rich.console import Console  # --help does not need rich
    from rich.table import Column, Table

    names = [name for name in rows[0] if any(row[name] for row in rows)]
    columns = (Column(n, justify="right" if n else "left", overflow="fold") for n in names)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(row[name] for name in names))
    text = io.StringIO()
    Console(
        file=text,
        width=COLUMNS,
        force_terminal=False,  # or else FORCE_COLOR with TERM=dumb would wrap at 80 columns
        force_jupyter=False,
        color_system=None,
        markup=False,
        emoji=False,
    ).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
