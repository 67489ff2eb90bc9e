"""The `compare` command, which makes as many pairs of runs as it takes to tell which is faster."""

import os
import shlex
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat

from rgat_bench.analysis.compare_result import COMPARE_FILE, CompareResult
from rgat_bench.analysis.intervals import Change
from rgat_bench.analysis.trials import Side, cautions_for, rounds
from rgat_bench.backends.registry import BackendSettings
from rgat_bench.engine.settings import WorkloadSettings
from rgat_bench.errors import InputError
from rgat_bench.options.keywords import takes_options
from rgat_bench.options.pickling import objects_among
from rgat_bench.options.settings import DEFAULT_BATCH_SIZE, BatchSize, flag, option
from rgat_bench.records.progress import log, report_progress
from rgat_bench.records.results import counted
from rgat_bench.runtime.flags import Parser, as_flags
from rgat_bench.runtime.output import clear_output, publish_texts
from rgat_bench.runtime.result import RunResult
from rgat_bench.runtime.settings import PresetSettings, RunSettings
from rgat_bench.runtime.tuned import with_tuned

_SIDE = (
    'flags of a run, as in --{}="--dtype int8", or a command; in Python, also a dict of keywords'
)
_SET_BY_COMPARE = "output count time quick accuracy trace user_conf audit_conf"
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


def _compare_sides(settings: CompareSettings) -> CompareResult:
    """Each run is a new process, so that the interval covers what differs between processes."""
    common = settings.given_to_groups() | settings.model_dump(
        include={"scenario", "max_batchsize"}, exclude_unset=True
    )
    sides = _side("base", settings.base, common), _side("new", settings.new, common)
    scenario = sides[0].scenario
    if scenario != sides[1].scenario or scenario == "Server":
        raise InputError("both sides need one scenario other than Server, which `bench` sweeps")
    log.info("Making a first, uncounted run of each side.")
    firsts = [side.trial() for side in sides]
    base, new = (first.result for first in firsts)
    if base and new and (differing := base.differs_in(new)):
        raise InputError(
            f"the sides differ in their {' and '.join(differing)}, so they do other work"
        )
    rates = [first.queries_per_second(scenario) for first in firsts]
    common_rate = min(rates) if max(rates) < _SIMILAR_SPEED * min(rates) else None
    for side, first in zip(sides, firsts, strict=True):
        side.count = side.count_for(first, settings.time, common_rate)
    start = time.monotonic()
    for pairs in rounds(sides):
        change = Change.of(pairs)
        spent = time.monotonic() - start
        log.info("After %s: %s.", counted(len(pairs), "pair"), change)
        if change.is_tight(settings.tolerance) or spent * (1 + 1 / len(pairs)) > settings.budget:
            break
        report_progress("Comparing", spent / settings.budget)
    report_progress("Comparing", 1.0)
    own = base or new
    is_rate = scenario == "Offline"
    return CompareResult(
        time=int(time.time()),
        system=own.system if own else {},
        base=_label(settings.base, base),
        new=_label(settings.new, new),
        metric="samples/s" if is_rate else "90th percentile latency in ms",
        pairs=[(a, b) if is_rate else (1e3 / a, 1e3 / b) for a, b in pairs],
        change=change.estimate,
        interval=change.interval,
        tolerance=settings.tolerance,
        verdict=change.verdict(settings.tolerance),
        demo=bool(own and own.demo),
        cautions=cautions_for(trial for side in sides for trial in side.trials),
    )


def _side(name: str, given: str | Mapping[str, Any], common: dict[str, Any]) -> Side:
    """Takes flags, keywords or a command."""
    text = given.strip() if isinstance(given, str) else ""
    command = text if text and not text.startswith("-") else None
    own = {} if command else _options(name, given, common.get("backend"))
    if stray := [option for option in _SET_BY_COMPARE.split() if option in own]:
        raise InputError(f"--{name} cannot have {flag(stray[0])}, which compare sets itself")
    if command and (objects := objects_among(common)):
        raise InputError(f"a command cannot be given {flag(objects[0])} as an object")
    if command and "{output}" not in command:
        command = _with_our_flags(command, common)
    load = with_tuned(RunSettings.of(common | own)).load
    return Side(common | own, load.scenario, load.max_batchsize or DEFAULT_BATCH_SIZE, command)


def _with_our_flags(command: str, common: dict[str, Any]) -> str:
    """Completes the command of another build of rgat-bench, which takes the same flags."""
    named = {word.partition("=")[0].replace("_", "-") for word in command.split()}
    options = {name: value for name, value in common.items() if flag(name) not in named}
    options |= {"user_conf": os.devnull, "audit_conf": os.devnull}
    flags = shlex.join(as_flags(options, common.get("backend")))
    literal = f"{command} {flags}".replace("{", "{{").replace("}", "}}")
    return f"{literal} --count {{count}} --output {{output}}"


def _label(given: str | Mapping[str, Any], result: RunResult | None) -> str:
    backend = result and result.args.get("backend")
    text = given.strip() if isinstance(given, str) else shlex.join(as_flags(given, backend))
    label = text or "the common flags alone"
    return f"{label} ({result.runtime})" if result else label


def _options(name: str, given: str | Mapping[str, Any], backend: object) -> dict[str, Any]:
    if not isinstance(given, str):
        return dict(given)
    common = ["--backend", backend] if given and isinstance(backend, str) else []  # for its flags
    try:
        return Parser("rgat-bench", RunSettings).options([*common, *shlex.split(given)])
    except (ValueError, InputError) as error:
        raise InputError(f"in --{name}: {error}") from error


@takes_options(CompareSettings, "base", "new")
def compare(**options: Any) -> CompareResult:
    """Says whether the new side is faster than the base. Other options are common to both."""
    settings = CompareSettings.of(options)
    clear_output(settings.output, [COMPARE_FILE])
    result = _compare_sides(settings)
    publish_texts({COMPARE_FILE: result.model_dump_json(indent=2)}, settings.output)
    return result
