"""Collects what a check finds, each under the name of its file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from rgat_bench.errors import InputError
from rgat_bench.harness.result import Check


@dataclass(frozen=True)
class Findings:
    base: Path
    checks: list[Check] = field(default_factory=list)

    def add(self, file: Path, passed: bool | None, detail: str) -> None:
        name = file.relative_to(self.base) if file != self.base else file
        self.checks.append(Check(str(name), passed, detail))

    def require(
        self, file: Path, holds: object, problem: str, remedy: str, waived: bool = False
    ) -> bool:
        """A waived rule that does not hold is only noted."""
        if not holds:
            self.add(file, None if waived else False, problem if waived else f"{problem}; {remedy}")
        return bool(holds)

    @contextmanager
    def reading(self, file: Path, remedy: str) -> Iterator[None]:
        """A file that cannot be read is one more finding, and the other checks go on."""
        try:
            yield
        except InputError as error:
            self.add(file, False, f"{error}; {remedy}")
