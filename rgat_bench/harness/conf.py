"""Reads LoadGen conf files leniently, and rewrites them in the one form that LoadGen accepts."""

import re
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import get_args

from rgat_bench.errors import InputError
from rgat_bench.harness.settings import Scenario
from rgat_bench.options.settings import read_config
from rgat_bench.records.progress import log

# Each key maps to its upper limit. LoadGen holds a latency as 64-bit nanoseconds.
_FRACTIONAL_KEYS = {"target_qps": 1e20, "target_latency": 1e12, "target_latency_percentile": 100}
_MIN_FRACTION = 1e-6
_MAX_NUMBER_LENGTH = 100
_KEYS = _FRACTIONAL_KEYS.keys() | {
    "accuracy_log_rng_seed",
    "accuracy_log_sampling_target",
    "accuracy_sample_count_override",
    "coalesce_queries",
    "max_async_queries",
    "max_duration",
    "max_query_count",
    "min_duration",
    "min_query_count",
    "mode",
    "performance_issue_same",
    "performance_issue_same_index",
    "performance_issue_unique",
    "performance_sample_count_override",
    "print_timestamps",
    "sample_concatenate_permutation",
    "samples_per_query",
}
_FIXED_KEYS = {"qsl_rng_seed", "sample_index_rng_seed", "schedule_rng_seed"}
_LINE = re.compile(r"([^\s=]+)\.([^\s.=]+)\.([^\s.=]+)\s*=\s*(.*)")
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)


@dataclass(frozen=True)
class Conf:
    values: dict[tuple[str, str, str], float] = field(default_factory=dict)
    """Each value is keyed by model, scenario and key."""

    def get(self, model: str, scenario: str, key: str) -> float | None:
        """Returns the value that LoadGen would choose."""
        names = [(m, s, key) for s in (scenario, "*") for m in (model, "*")]
        return next((self.values[name] for name in names if name in self.values), None)

    def for_any_model(self) -> "Conf":
        """Renames every model to `*`, because LoadGen reads only the `*` lines of an audit file."""
        specific_last = sorted(self.values.items(), key=lambda line: line[0][0] != "*")
        return Conf({("*", scenario, key): value for (_, scenario, key), value in specific_last})

    def lines(self) -> list[str]:
        return [f"{'.'.join(name)} = {value}" for name, value in self.values.items()]

    def text(self) -> str:
        return "".join(f"{line}\n" for line in self.lines())

    def write(self, file: Path) -> str:
        file.write_text(self.text())
        return str(file)


def read_conf(file: Path | None, model: str) -> Conf:
    """Reads the lines that apply to `model`, and warns of typos that LoadGen would ignore."""
    if file is None:
        return Conf()
    values = {}
    for number, line in enumerate(read_config(file).split("\n"), start=1):
        if not (content := line.partition("#")[0].strip()):
            continue
        place = f"{file} line {number}"
        if not (match := _LINE.fullmatch(content)):
            raise InputError(f"{place}: expected 'model.scenario.key = value', not {content!r}")
        line_model, scenario, key, value = match.groups()
        if line_model not in (model, "*") and not _nearest(line_model, {model}, cutoff=0.75):
            continue  # one file often serves several benchmarks
        if problem := _problem(line_model, scenario, key, model):
            log.warning("%s: %r has no effect: %s", place, content, problem)
        else:
            values[line_model, scenario, key] = _number(key, value, place)
    return Conf(values)


def _problem(line_model: str, scenario: str, key: str, model: str) -> str | None:
    if key in _FIXED_KEYS:
        return "LoadGen's seeds are fixed for each round"
    parts = [
        ("model", line_model, {model, "*"}),
        ("scenario", scenario, {*get_args(Scenario), "*"}),
    ]
    for what, word, valid in [*parts, ("key", key, _KEYS)]:
        if word not in valid:
            return f"unknown {what} {word!r}; the nearest is {_nearest(word, valid, cutoff=0)!r}"
    return None


def _nearest(word: str, valid: set[str], cutoff: float) -> str | None:
    by_lowered = {spelling.lower(): spelling for spelling in valid}
    matches = get_close_matches(word.lower(), by_lowered, n=1, cutoff=cutoff)
    return by_lowered[matches[0]] if matches else None


def _number(key: str, text: str, place: str) -> float:
    """Parses a value so that it can be rewritten, since LoadGen reads 1e6 as 1 and 010 as 8."""
    if not _NUMBER.fullmatch(text) or len(text) > _MAX_NUMBER_LENGTH:
        raise InputError(f"{place}: {key} must be a plain number, 0 or more, not {text!r}")
    value = int(text) if text.isdigit() else float(text)
    if key in _FRACTIONAL_KEYS:
        if not _MIN_FRACTION <= value < _FRACTIONAL_KEYS[key]:
            limits = f"{_MIN_FRACTION:g} to below {_FRACTIONAL_KEYS[key]:g}"
            raise InputError(f"{place}: {key} cannot be {text}; it goes from {limits}")
        return value
    if value != int(value) or value >= 2**64:
        raise InputError(f"{place}: {key} must be a whole number below 2^64, not {text}")
    return int(value)
