"""Defines what is asked of an engine: a request for some nodes' answers, or a job."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from rgat_bench.backends.base import Batch, Output
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.links import Wanted

Here = Literal["never", "if idle", "if brief"]
"""Says when the submitting thread may compute the answers itself. Brief work must also be idle."""


class RunsBatches(Protocol):
    """Is all that the scheduler knows of a backend. `Backend` explains each member."""

    concurrency: int
    keeps_calls_apart: bool
    takes_additions: bool
    takes_any_thread: bool

    def answer_batch(self, batch: Batch) -> Output: ...


class Pending:
    """Waits in the scheduler's queue. Whoever submits it learns of its end from `on_end`."""

    arrival = 0
    has_ended = False
    error: BaseException | None = None
    on_end: Callable[[], object] | None = None
    """Runs on the thread that ends this, and may run more than once."""

    def end(self, error: BaseException | None = None) -> None:
        if self.has_ended:
            return
        self.error = error
        self.has_ended = True
        if on_end := self.on_end:
            on_end()


class Request(Pending):
    """Asks for the outputs of some nodes of one type, or else for what is `wanted` of links."""

    backend: RunsBatches
    """The engine sets this and `batch_size` as it accepts the request."""
    batch_size = 0
    taken = 0
    """This many of the ids have gone into batches."""

    def __init__(
        self,
        ids: np.ndarray,
        node_type: str | None = None,
        additions: Additions | None = None,
        stream: "Stream | None" = None,
        tags: Sequence[int] = (),
        may_take_a_pass: bool = True,
        wanted: Wanted | None = None,
        times: np.ndarray | None = None,
    ) -> None:
        """The ids and the additions must have been checked. By default the type is the task's.

        With a `stream`, the answers go there with the ids' `tags`, and the request has no result.
        `times` has a moment for each id. Without it, each is seen at its own time, if it has one.
        """
        self.ids = ids
        self.node_type = node_type
        self.additions = additions
        self.stream = stream
        self.tags = tags
        self.may_take_a_pass = may_take_a_pass
        self.wanted = wanted
        self.times = times
        self._answers: dict[int, np.ndarray] = {}

    def piece(self, start: int = 0, end: int | None = None) -> "Piece":
        return Piece(self, start, self.ids[start:end])

    def take(self, count: int) -> "Piece":
        start = self.taken
        self.taken = min(start + count, len(self.ids))
        return self.piece(start, self.taken)

    def answer(self, start: int, rows: np.ndarray) -> None:
        """Takes the rows of the piece that began at `start`, or those of all the ids."""
        self._answers[start] = rows
        if len(rows) == len(self.ids) or len(self._answers) * self.batch_size >= len(self.ids):
            self.end()

    def cancel(self) -> None:
        """Drops the ids that are still waiting. Nobody may ask for the result afterwards."""
        self.has_ended = True

    def result(self) -> np.ndarray:
        """Hands over the rows, once, after the request has ended."""
        if self.error:
            raise self.error
        answers = self._answers
        if len(answers) == 1:
            return answers.pop(0)
        return np.concatenate([answers.pop(start) for start in sorted(answers)])


@dataclass(slots=True)
class Piece:
    """Is the part of a request that goes into one batch."""

    request: Request
    start: int
    ids: np.ndarray

    @property
    def times(self) -> np.ndarray | None:
        times = self.request.times
        return None if times is None else times[self.start : self.start + len(self.ids)]


class Answered(NamedTuple):
    """Is one batch of a stream, with the backend's output as it came."""

    number: int
    ids: np.ndarray
    tags: list[int]
    output: Output


@dataclass(frozen=True)
class Stream:
    """Receives the answers to many requests, as a LoadGen test does.

    Its ids fill batches in the order of issue, and share those with nobody else. No batch reuses
    anything of another.
    """

    receive: Callable[[Answered], None]
    """Runs on the thread that computed the batch, and so on several threads at once."""
    batch_numbers: Iterator[int] = field(default_factory=itertools.count)
    """With `--draws fresh`, a batch's number decides its edges."""
    timer: AbstractContextManager[None] = field(default_factory=nullcontext)
    """Is entered while the backend runs a batch."""
    done: Future[None] = field(default_factory=Future)

    def end(self, error: BaseException | None = None) -> None:
        """Drops the ids that are still waiting. Only the first call counts."""
        with suppress(InvalidStateError):
            if error is None:
                self.done.set_result(None)
            else:
                self.done.set_exception(error)


class Job(Pending):
    """Runs a function on one of a scheduler's threads, where Ctrl-C cannot interrupt it."""

    def __init__(
        self, function: Callable[[], Any], on_error: Callable[[BaseException], None] | None = None
    ) -> None:
        self._function = function
        self._on_error = on_error
        self._value = None
        self._decision: dict[str, bool] = {}

    def run(self) -> None:
        try:
            if self._decision.setdefault("runs", True):
                self._value = self._function()
        except BaseException as error:
            self.end(error)
        else:
            self.end()

    def end(self, error: BaseException | None = None) -> None:
        if error and self._on_error:
            self._on_error(error)
        super().end(error)

    @property
    def has_begun(self) -> bool:
        return self._decision.get("runs", False)

    def cancel(self) -> bool:
        """Says whether that came in time. Otherwise the job has begun, and will finish."""
        return not self._decision.setdefault("runs", False)

    def result(self) -> Any:
        if self.error:
            raise self.error
        return self._value
