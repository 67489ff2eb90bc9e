"""Defines the result that `verify` returns and writes as `verify.json`."""

from typing import Literal

from pydantic import computed_field

from rgat_bench.graph.formats import TOLERANCES
from rgat_bench.records.results import Check, Record

VERIFY_FILE = "verify.json"
_ANSWERS = {"classes": "classes", "yes or no": "labels", "regression": "values"}
TOLERANCE_HELP = (
    "the largest error that verifying allows, as a share of a sample's largest logit (default: "
    f"{', '.join(f'{share:g} in {name}' for name, share in TOLERANCES.items())})"
)


class WorstSample(Record):
    node: int
    place: int
    """Its place in the batch."""
    batch_size: int
    expected_class: int | None
    found_class: int | None
    """These two are None unless the outputs stand for classes."""


class CaseResult(Record):
    name: str
    samples: int
    """This many were compared, which for a large model is a part of the batch."""
    agreeing: int
    largest_error: float
    passed: bool
    worst: WorstSample | None = None
    problem: str | None = None
    """Says what was wrong with an answer that could not be compared."""

    def cells(self) -> dict[str, str]:
        return {
            "batch": self.name,
            "compared": f"{self.samples:,}",
            "agreement": f"{self.agreeing / self.samples:.1%}",
            "largest error": "" if self.problem else f"{self.largest_error:.2g}",
            "": "ok" if self.passed else "FAIL",
        }


class VerifyResult(Record):
    format: Literal[1] = 1
    time: int
    system: dict[str, str]
    backend: str
    dtype: str
    tolerance: float
    gives_logits: bool
    samples_for_itself: bool
    """If so, the cases ran on a part of the graph in which no sampler drops an edge."""
    cases: list[CaseResult]
    demo: bool = False
    task: str = "classes"
    """Says what it means for a sample to agree: the same class, the same labels or close values."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return all(case.passed for case in self.cases)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def largest_error(self) -> float:
        return max(case.largest_error for case in self.cases)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def agreement(self) -> float:
        return sum(case.agreeing for case in self.cases) / sum(case.samples for case in self.cases)

    def describe_worst(self) -> str:
        case = max(self.cases, key=lambda case: (not case.passed, case.largest_error))
        if not (case.worst or case.problem):
            return f"The worst batch is '{case.name}', with an error of {case.largest_error:.2g}"
        if not (worst := case.worst):
            return f"In the batch '{case.name}', {case.problem}"
        classes = (
            f"class {worst.found_class} against the reference model's {worst.expected_class}, with "
        )
        return (
            f"The worst sample is node {worst.node}, at place {worst.place} of {worst.batch_size} "
            f"in the batch '{case.name}': {'' if worst.found_class is None else classes}"
            f"an error of {case.largest_error:.2g}"
        )

    def notes(self) -> list[str]:
        classes = (
            "The backend gives only classes, so an error is the least that could explain its class."
        )
        own_draws = (
            "The backend samples for itself, so the batches ran on a part of the graph where no "
            "edge is dropped. On the whole graph, "
            "its errors are within twice those of another draw."
        )
        unit = "An error is a share of the sample's largest logit in the reference model."
        applies = {classes: not self.gives_logits, own_draws: self.samples_for_itself}
        return [unit, *filter(applies.get, applies), f"{self.describe_worst()}."]

    def headline(self) -> str:
        error = f"its largest error is {self.largest_error:.2g} (tolerance {self.tolerance:g})"
        return (
            f"{self.backend} in {self.dtype} {'is right' if self.passed else 'is WRONG'}: "
            f"{error if self.gives_logits else 'it gives no logits to compare'}, and "
            f"{self.agreement:.1%} of its {_ANSWERS[self.task]} agree with the reference model's."
        )

    def as_check(self) -> Check:
        worst = "" if self.passed else f" {self.describe_worst()}."
        return Check("verify", self.passed, self.headline() + worst)

    def __repr__(self) -> str:
        verdict = "passed" if self.passed else "FAILED"
        return f"<VerifyResult: {self.backend} {verdict}, largest error {self.largest_error:.2g}>"

    __str__ = __repr__
