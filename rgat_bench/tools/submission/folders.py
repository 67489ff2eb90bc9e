"""Finds the results in a run's folder, a result's folder or a submission tree."""

from dataclasses import dataclass, field
from pathlib import Path

from rgat_bench.errors import InputError, reading
from rgat_bench.harness.accuracy_log import ACCURACY_TEXT
from rgat_bench.harness.summary_log import SUMMARY_LOG
from rgat_bench.tools.submission.rounds import Round

PERFORMANCE = Path("performance/run_1")
ACCURACY = Path("accuracy")


@dataclass(frozen=True)
class ResultFolder:
    root: Path
    performance: Path | None
    accuracy: Path | None
    submitter: Path | None = field(default=None, kw_only=True)
    """Its submitter's folder, if it lies in a tree."""

    @property
    def system(self) -> str:
        return self.root.resolve().parents[1].name

    @property
    def division(self) -> str | None:
        return self.submitter.resolve().parent.name if self.submitter else None

    @property
    def system_file(self) -> Path:
        if self.submitter:
            return self.submitter / "systems" / f"{self.system}.json"
        return self.root / "system.json"

    def beside(self, folder: str) -> Path:
        """The same system and scenario under another of the submitter's folders."""
        if not self.submitter:
            return self.root
        return self.submitter / folder / self.system / "rgat" / self.root.resolve().name

    def test(self, name: str, mlperf_round: Round) -> Path:
        return self.beside(mlperf_round.compliance) / name


def find_results(path: Path) -> list[ResultFolder]:
    if not path.exists():
        raise InputError(f"there is no file or folder named {path}")
    folder = path.parent if path.is_file() else path
    if (folder / SUMMARY_LOG).exists() or (folder / ACCURACY_TEXT).exists():
        is_accuracy = (folder / ACCURACY_TEXT).exists() or _is_an_accuracy_runs(
            folder / SUMMARY_LOG
        )
        return [ResultFolder(folder, *((None, folder) if is_accuracy else (folder, None)))]
    if (folder / PERFORMANCE).is_dir() or (folder / ACCURACY / SUMMARY_LOG).exists():
        return [ResultFolder(folder, folder / PERFORMANCE, folder / ACCURACY)]
    found = [
        ResultFolder(root, root / PERFORMANCE, root / ACCURACY, submitter=root.parents[3])
        for above in ("", "*/", "*/*/")
        for root in sorted(folder.glob(f"{above}results/*/rgat/*"))
        if root.is_dir()
    ]
    if not found:
        raise InputError(f"{path} holds neither LoadGen's logs nor a tree with R-GAT results")
    return found


def _is_an_accuracy_runs(summary: Path) -> bool:
    """That one has only its count of warnings and errors."""
    with reading(summary, "LoadGen's summary"):
        return b"encountered" in (text := summary.read_bytes()) and b"====" not in text
