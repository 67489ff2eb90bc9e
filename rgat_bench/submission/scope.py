"""Holds the context that decides which rules apply to a result, and the checks all files share."""

from codecs import BOM_UTF8
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from rgat_bench.errors import reading
from rgat_bench.submission.findings import Findings, Rule
from rgat_bench.submission.folders import ResultFolder
from rgat_bench.submission.rounds import Round

RESTORE_REMEDY = "copy it again from the run, or repeat the run"
FULL_RUN_REMEDY = "run the full dataset, with nothing that shortens the run, such as --quick"
_ALWAYS_ALLOWED = ("mlperf_log_trace.json", "results.json", ".gitkeep")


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
