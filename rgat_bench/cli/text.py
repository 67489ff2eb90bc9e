"""Formats results as text: a run's summary, and tables that fit 100 columns."""

import io
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from rgat_bench.analysis.bench_result import BenchResult, LoadCurve
from rgat_bench.analysis.compare_result import CompareResult
from rgat_bench.analysis.forecasting.result import ForecastResult
from rgat_bench.analysis.verify_result import VerifyResult
from rgat_bench.harness.result import Performance, Score
from rgat_bench.records.results import UNKNOWN_DTYPE, as_percentages, shares_of
from rgat_bench.runtime.result import RunResult
from rgat_bench.runtime.tuned import TuneResult

COLUMNS = 100
_BAR_WIDTH = 30


def summarise(result: RunResult) -> str:
    args = result.args
    model = result.model.name if result.model else args["model_name"]
    settings = args["device"], args["dtype"], f"batch {args['max_batchsize']:,}"
    known = ", ".join(each for each in settings if each != UNKNOWN_DTYPE)
    title = f"{model} {args['scenario']}, {result.mode}: {result.runtime} on {known}"
    return "\n".join(["", title, *(f"  {label:<16} {text}" for label, text in _rows(result))])


def describe_target(score: Score) -> str:
    if not score.is_complete:
        return "a partial score cannot pass"
    if score.target is None:
        return "none for this dataset"
    return f"{score.target:.4%}, {'met' if score.passed else 'NOT met'}"


def _rows(result: RunResult) -> Iterator[tuple[str, str]]:
    demo = "DEMO: a small generated graph and model; its figures say nothing about IGBH"
    args = result.args
    place = f" at {args['dataset_path']}" if args["dataset_path"] else ""
    data = f"store {args['store']}" if args["store"] else f"{args['dataset']}{place}"
    yield "Dataset", demo if result.demo else result.replayed or data
    if (graph := result.graph) and graph.is_users:
        samples = graph.sample_name or f"{graph.node_type} samples"
        yield "", f"{graph}; {result.sample_count:,} {samples}"
    if result.model and result.model.digest:
        yield "Model", str(result.model)
    if result.fallback_reason:
        yield "Backend", f"{result.runtime}, because {result.fallback_reason}"
    if result.plan_reason:
        yield "Plan", f"the whole graph for each batch, because {result.plan_reason}"
    if result.performance:
        yield "Result", _headline(result, result.performance)
    if result.client_limit:
        yield "", result.client_limit
    if work := result.work:
        yield "A sample needed", str(work)
        if work.caution:
            yield "", work.caution
    if score := result.accuracy_results:
        yield "Result", str(score)
        yield "Target", describe_target(score)
    yield "Validity", "VALID" if result.valid else "INVALID"
    yield from (("", reason) for reason in result.invalid_reasons)
    if result.audit is not None:
        yield "Audit", f"settings from {result.args['audit_conf']} were applied"
    if shares := result.ceiling_shares():
        yield "Of the ceilings", as_percentages(shares)
    for label, seconds in {
        "Time": result.stage_seconds,
        "GPU time": result.gpu_stage_seconds,
    }.items():
        if shares := shares_of(seconds):
            yield label, as_percentages(shares)
    if result.was_disturbed:
        yield "Busy machine", f"other work took {result.other_load:.0%} of the cores' time"
    if workers := result.backend.get("workers"):
        where = f", on {len(result.nodes)} Ray nodes" if result.nodes else ""
        yield "Workers", f"{workers}{where}, with threads: {result.backend['worker_threads']}"
    if policy := result.backend.get("memory_policy"):
        yield "Memory policy", policy
    if idle := result.backend.get("idle_gpus"):
        yield "Idle GPUs", f"{idle}; --workers auto uses them all"
    for name in sorted(result.backend.keys() & {"budget", "shard"}):
        yield name.capitalize(), result.backend[name]
    for number, reason in enumerate(result.departures):
        yield "" if number else "Not submittable", reason
    yield "Logs", args["output"]
    if args.get("trace"):
        yield "Trace", f"open {Path(args['output'], 'trace.json')} at ui.perfetto.dev"


def _headline(result: RunResult, performance: Performance) -> str:
    rate = f"{performance.samples_per_second:,.1f} samples/s"
    if result.args["scenario"] == "Server":
        bound = result.loadgen["target_latency_ns"] / 1e6
        latency = 1e3 * performance.latencies["99"]
        tail = f"99th percentile latency {latency:,.2f} ms, bound {bound:g} ms"
        if result.mode == "find-peak" and result.valid:
            return f"peak {rate}; {tail}"
        return f"{tail}, at an offered {rate} (--find-peak-performance finds the capacity)"
    if performance.percentile is None:
        return rate
    if performance.percentile_latency is None:
        return f"too few queries to estimate the latency ({rate})"
    latency = 1e3 * performance.percentile_latency
    return f"{performance.percentile:g}th percentile latency {latency:,.3f} ms ({rate})"


def bench_table(result: BenchResult) -> str:
    system, args = result.system, result.args
    machine = f"{system.get('gpu', system['cpu'])}, {system['cores']} cores"
    method = f"median of {args['repeats']} interleaved {args['scenario']} runs"
    if result.curves:
        method = f"Server, for about {args['time']:g} s at each rate"
    body = map(_curve, result.curves) if result.curves else _bench_rows(result)
    heading = _wrapped(f"{machine}; {method}", *result.describe_inputs(), *result.cautions)
    every_node = [_wrapped(*lines)] if (lines := result.describe_every_node()) else []
    return "\n\n".join([heading, *every_node, *body, f"Saved in {args['output']}"])


def tune_table(result: TuneResult) -> str:
    best = f"Best: {result.best()}. Run with --tuned {shlex.quote(str(result.folder))}"
    return (
        f"{_table([trial.cells() for trial in result.trials])}\n{_wrapped(*result.cautions, best)}"
    )


def verify_table(result: VerifyResult) -> str:
    table = _table([case.cells() for case in result.cases])
    return "\n\n".join([table, _wrapped(*result.notes()), _wrapped(result.headline())])


def compare_table(result: CompareResult) -> str:
    demo = ["This is the DEMO, whose figures say nothing about IGBH; give --dataset-path."]
    cautions = (demo if result.demo else []) + result.cautions
    return f"{_table(result.rows())}\n\n{_wrapped(*cautions, result.headline())}"


def forecast_table(result: ForecastResult) -> str:
    return "\n\n".join(
        [
            _wrapped(result.headline(), *result.cautions()),
            _table([each.cells() for each in result.formats]),
            _wrapped("It measured:", *(f"- {fact}" for fact in result.measured)),
            _wrapped("It assumes:", *(f"- {fact}" for fact in result.assumptions)),
        ]
    )


def _bench_rows(result: BenchResult) -> Iterator[str]:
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
