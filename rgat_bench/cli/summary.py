"""Formats the summary that is printed at the end of a run."""

from collections.abc import Iterator
from pathlib import Path

from rgat_bench.harness.result import Performance, Score
from rgat_bench.records import as_percentages, shares_of
from rgat_bench.runtime.result import RunResult

_BUSY_CPU_SHARE = 0.1


def summarise(result: RunResult) -> str:
    args = result.args
    model = result.model.name if result.model else args["model_name"]
    title = (
        f"{model} {args['scenario']}, {result.mode}: {result.runtime} on "
        f"{args['device']}, {args['dtype']}, batch {args['max_batchsize']:,}"
    )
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
    yield "Dataset", demo if result.demo else data
    if (graph := result.graph) and graph.is_users:
        yield "", f"{graph}; {result.sample_count:,} {graph.node_type} samples"
    if result.model and result.model.digest:
        yield "Model", str(result.model)
    if result.plan_reason:
        yield "Plan", f"the whole graph for each batch, because {result.plan_reason}"
    if result.performance:
        yield "Result", _headline(result, result.performance)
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
    if (result.other_load or 0) > _BUSY_CPU_SHARE:
        yield "Busy machine", f"other work took {result.other_load:.0%} of the cores' time"
    if workers := result.backend.get("workers"):
        yield "Workers", workers + (f", on {len(result.nodes)} Ray nodes" if result.nodes else "")
    for name in sorted(result.backend.keys() & {"budget", "shard"}):
        yield name.capitalize(), result.backend[name]
    for number, reason in enumerate(result.not_submittable):
        yield "" if number else "Not submittable", reason
    yield "Logs", args["output"]
    if args.get("trace"):
        yield "Trace", f"open {Path(args['output'], 'trace.json')} at ui.perfetto.dev"


def _headline(result: RunResult, performance: Performance) -> str:
    rate = f"{performance.samples_per_second:,.1f} samples/s"
    if result.args["scenario"] == "Server":
        bound = result.loadgen["target_latency_ns"] / 1e6
        latency = 1e3 * performance.latencies["99"]
        peak = "peak " if result.mode == "find-peak" and result.valid else ""
        return f"{peak}{rate}; 99th percentile latency {latency:,.2f} ms, bound {bound:g} ms"
    if performance.percentile is None:
        return rate
    if performance.percentile_latency is None:
        return f"too few queries to estimate the latency ({rate})"
    latency = 1e3 * performance.percentile_latency
    return f"{performance.percentile:g}th percentile latency {latency:,.3f} ms ({rate})"
