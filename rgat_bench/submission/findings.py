"""Collects what a check finds, each under the name of its file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from rgat_bench.errors import InputError
from rgat_bench.records import Check

OURS_MARK = "[our check]"


class Rule(Enum):
    """Says what follows from breaking a rule."""

    THEIRS = "MLCommons' checker rejects it"
    OURS = "their checker accepts it, but the result would be untrue or against MLPerf's rules"
    EXCUSED = "it is only worth a note"

    def unless(self, is_excused: bool) -> "Rule":
        return Rule.EXCUSED if is_excused else self


@dataclass(frozen=True)
class Findings:
    base: Path
    checks: list[Check] = field(default_factory=list)

    def add(self, file: Path, passed: bool | None, detail: str) -> None:
        name = os.path.relpath(file, self.base) if file != self.base else str(file)
        # A file may hold a lone surrogate, which cannot be printed.
        name, detail = (text.encode(errors="backslashreplace").decode() for text in (name, detail))
        self.checks.append(Check(name, passed, detail))

    def require(
        self, file: Path, holds: object, problem: str, remedy: str, rule: Rule = Rule.THEIRS
    ) -> bool:
        if holds:
            return True
        if rule is Rule.EXCUSED:
            self.add(file, None, problem)
        else:
            self.add(file, False, f"{problem}; {remedy}" + f" {OURS_MARK}" * (rule is Rule.OURS))
        return False

    @contextmanager
    def reading(self, file: Path, remedy: str, rule: Rule = Rule.THEIRS) -> Iterator[None]:
        """Records an unreadable file as a finding, so that the other checks can continue."""
        try:
            yield
        except InputError as error:
            self.require(file, False, str(error), remedy, rule)
