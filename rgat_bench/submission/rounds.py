"""Defines everything that differs between rounds of MLPerf Inference."""

from enum import Enum
from typing import Any, NamedTuple

from rgat_bench.errors import InputError

SEED_NAMES = ("qsl_rng_seed", "sample_index_rng_seed", "schedule_rng_seed")


class Rule(Enum):
    """Says what follows from breaking a rule."""

    THEIRS = "MLCommons' checker rejects it"
    OURS = "their checker accepts it, but the result would be untrue or against MLPerf's rules"
    EXCUSED = "it is only worth a note"

    def unless(self, is_excused: bool) -> "Rule":
        return Rule.EXCUSED if is_excused else self


class Round(NamedTuple):
    name: str
    seeds: tuple[int, int, int]
    test01_seed: int = 720381539243781796
    # The next four name a submitter's folders and the pattern of the measurements file.
    source: str = "src"
    measurements: str = "results"
    compliance: str = "results"
    measurements_file: str = "measurements.json"
    has_first_checker: bool = False
    """The round uses MLCommons' original checker, which has more rules than the rewritten one."""
    needs_calibration: bool = False
    """The round's checker fails a closed tree that has no calibration.md."""
    open_needs_equal_issue: bool = False
    needs_results_of_all: bool = False
    """The round's checker fails a system that is described but has no results."""
    needs_source_per_model: bool = False
    """The round's checker looks for the source under the name of the result's model folder."""

    def dropped(self, since: Rule = Rule.EXCUSED) -> Rule:
        """Returns how this round treats a rule that the rewritten checker dropped."""
        return Rule.THEIRS if self.has_first_checker else since


_V5: dict[str, Any] = {
    "source": "code",
    "measurements": "measurements",
    "compliance": "compliance",
    "measurements_file": "{system}*.json",
    "needs_source_per_model": True,
    "has_first_checker": True,
}
ROUNDS = (
    Round("v5.0", (6023615788873153749, 15036839855038426416, 9933818062894767841), **_V5),
    Round(
        "v5.1",
        (1780908523862526354, 14771362308971278857, 18209322760996052031),
        **_V5,
        needs_calibration=True,
        open_needs_equal_issue=True,
        needs_results_of_all=True,
    ),
    Round("v6.0", (2465351861681999779, 14276810075590677512, 3936089224930324775)),
    Round("v6.1", (2085463073848966840, 2747215439041700203, 16159082839903944936)),
)
CURRENT = ROUNDS[-1]


def round_named(name: str) -> Round:
    for known in ROUNDS:
        if name in (known.name, known.name.removeprefix("v")):
            return known
    raise InputError(f"unknown round {name!r}; choose from {', '.join(r.name for r in ROUNDS)}")


def round_with(seeds: tuple[float, ...]) -> Round | None:
    return next((known for known in ROUNDS if known.seeds == seeds), None)
