"""Decides whether one side is faster than another, with as many pairs of runs as that takes."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat

from rgat_bench.analysis.compare_result import CompareResult
from rgat_bench.analysis.intervals import Change
from rgat_bench.analysis.pairs import growing_pairs
from rgat_bench.analysis.sides import Side
from rgat_bench.analysis.trials import Trial, sample_count
from rgat_bench.backends.settings import BackendSettings
from rgat_bench.errors import InputError
from rgat_bench.harness.settings import BatchSize
from rgat_bench.progress import log, report_progress
from rgat_bench.runtime.settings import PresetSettings, WorkloadSettings
from rgat_bench.settings import DEFAULT_BATCH_SIZE, option

_SIDE = (
    'flags of a run, as in --{}="--dtype int8", or a command; in Python, also a dict of keywords'
)
_SIMILAR_SPEED = 2  # sides within this factor get equal runs, whose start-up then weighs the same


class CompareSettings(WorkloadSettings):
    backend: BackendSettings
    presets: PresetSettings
    base: str | dict[str, Any] = option("", _SIDE.format("base"))
    new: str | dict[str, Any] = option("", _SIDE.format("new"))
    scenario: Literal["Offline", "SingleStream", "MultiStream"] = option(
        "Offline", "Offline compares throughput, and the others the 90th percentile latency"
    )
    max_batchsize: BatchSize | None = option(None, "the maximum batch size")
    tolerance: Annotated[float, Field(gt=0, lt=1)] = option(
        0.01, "a change within this fraction counts as the same"
    )
    budget: PositiveFloat = option(600.0, "seconds to spend, after any preparing and compiling")
    time: PositiveFloat = option(2.0, "about how many seconds each run lasts")
    output: Path = option(Path("output/compare"), "the folder for compare.json")


def compare_sides(settings: CompareSettings) -> CompareResult:
    """Each run is a new process, so that the interval covers what differs between processes."""
    common = settings.given_to_groups() | settings.model_dump(
        include={"scenario", "max_batchsize"}, exclude_unset=True
    )
    sides = Side("base", settings.base, common), Side("new", settings.new, common)
    scenario = sides[0].scenario
    if scenario != sides[1].scenario or scenario == "Server":
        raise InputError("both sides need one scenario other than Server, which `bench` sweeps")
    log.info("Making a first, uncounted run of each side.")
    firsts = [s.trial(sample_count(scenario, s.batch or DEFAULT_BATCH_SIZE, 0)) for s in sides]
    base, new = (first.result for first in firsts)
    if base and new and (differing := base.differs_in(new)):
        raise InputError(
            f"the sides differ in their {' and '.join(differing)}, so they do other work"
        )

    def speed_of(side: Side, count: int) -> Callable[[], float]:
        return lambda: side.trial(count).speed(scenario)

    start, counts = time.monotonic(), _counts(sides, firsts, settings.time)
    for pairs in growing_pairs(*map(speed_of, sides, counts)):
        change, spent = Change.of(pairs), time.monotonic() - start
        log.info("After %d pair%s: %s.", len(pairs), "s" * (len(pairs) > 1), change)
        if change.is_tight(settings.tolerance) or spent * (1 + 1 / len(pairs)) > settings.budget:
            break
        report_progress("Comparing", spent / settings.budget)
    report_progress("Comparing", 1.0)
    own, is_rate = base or new, scenario == "Offline"
    return CompareResult(
        time=int(time.time()),
        system=own.system if own else {},
        base=sides[0].label,
        new=sides[1].label,
        metric="samples/s" if is_rate else "90th percentile latency in ms",
        pairs=pairs if is_rate else [(1e3 / a, 1e3 / b) for a, b in pairs],
        change=change.estimate,
        interval=change.interval,
        tolerance=settings.tolerance,
        verdict=change.verdict(settings.tolerance),
        demo=bool(own and own.demo),
    )


def _counts(sides: tuple[Side, Side], firsts: list[Trial], seconds: float) -> list[int]:
    rates = [first.queries_per_second(sides[0].scenario) for first in firsts]
    if max(rates) < _SIMILAR_SPEED * min(rates):
        rates = [min(rates)] * 2
    return [
        sample_count(
            side.scenario, first.batch_size(side.batch or DEFAULT_BATCH_SIZE), seconds * rate
        )
        for side, first, rate in zip(sides, firsts, rates, strict=True)
    ]
