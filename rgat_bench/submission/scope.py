"""Holds what decides which rules apply to a result, and collects what its checks find."""

import os
from codecs import BOM_UTF8
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from rgat_bench.errors import InputError, reading
from rgat_bench.records.results import Check
from rgat_bench.runtime.folders import ResultFolder
from rgat_bench.submission.rounds import Round, Rule

OURS_MARK = "[our check]"
RESTORE_REMEDY = "copy it again from the run, or repeat the run"
FULL_RUN_REMEDY = "run the full dataset, with nothing that shortens the run, such as --quick"
_ALWAYS_ALLOWED = ("mlperf_log_trace.json", "results.json", ".gitkeep")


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
            mark = f" {OURS_MARK}" if rule is Rule.OURS else ""
            self.add(file, False, f"{problem}; {remedy}{mark}")
        return False

    @contextmanager
    def reading(self, file: Path, remedy: str, rule: Rule = Rule.THEIRS) -> Iterator[None]:
        """Records an unreadable file as a finding, so that the other checks can continue."""
        try:
            yield
        except InputError as error:
            self.require(file, False, str(error), remedy, rule)


@dataclass(frozen=True)
class Scope:
    result: ResultFolder
    round: Round
    findings: Findings
    is_rehearsal: bool
    """A rehearsal is excused for being short and small."""

    @property
    def in_tree(self) -> bool:
        return bool(self.result.submitter)

    @property
    def is_open(self) -> bool:
        return self.result.division == "open"

    def text(self, file: Path) -> str:
        with reading(file, "UTF-8 text"):
            return file.read_text(encoding="utf-8-sig")

    def require_no_bom(self, file: Path) -> None:
        with reading(file, "a file"), file.open("rb") as stream:
            has_bom = self.in_tree and stream.read(len(BOM_UTF8)) == BOM_UTF8
        problem = "starts with a byte-order mark, which MLCommons' checker cannot read"
        self.findings.require(file, not has_bom, problem, "save it without one")

    def require_only(self, folder: Path, names: Collection[str], rule: Rule) -> None:
        """In a tree, a folder of logs may hold no other file."""
        files = sorted(file.name for file in folder.glob("*") if self.in_tree and file.is_file())
        extra = ", ".join(name for name in files if name not in (*names, *_ALWAYS_ALLOWED))
        self.findings.require(folder, not extra, f"also holds {extra}", "remove that", rule)
