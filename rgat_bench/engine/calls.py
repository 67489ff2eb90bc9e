"""Holds what a caller waits for: the answers to its ids, or a function's turn on the backend."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Pending:
    """`finished` is called once, on whichever thread ends this."""

    def __init__(self, finished: Callable[[], object]) -> None:
        self._finished = [finished]
        self.has_ended = False
        self.error: BaseException | None = None

    def end(self, error: BaseException | None = None) -> None:
        """Drops whatever still waits in the queue. Only the first call counts."""
        try:
            finished = self._finished.pop()
        except IndexError:
            return
        self.error, self.has_ended = error, True
        finished()


class Job(Pending):
    def __init__(self, function: Callable[[], Any], finished: Callable[[], object]) -> None:
        super().__init__(finished)
        self.function, self._value = function, None

    def answer(self, value: Any) -> None:
        self._value = value
        self.end()

    def result(self) -> Any:
        if self.error:
            raise self.error
        return self._value


class Call(Pending):
    """Is cut into the same pieces whoever else is calling, since a piece's ids share nodes."""

    def __init__(self, ids: np.ndarray, batch_size: int, finished: Callable[[], object]) -> None:
        super().__init__(finished)
        self.batch_size, self.waiting = batch_size, len(ids)
        self._ids = ids
        self._answers: dict[int, np.ndarray] = {}

    def next_piece(self) -> "Piece":
        start = len(self._ids) - self.waiting
        ids = self._ids[start : start + self.batch_size]
        self.waiting -= len(ids)
        return Piece(self, start, ids)

    def answer(self, start: int, rows: np.ndarray) -> None:
        self._answers[start] = rows
        if len(self._answers) * self.batch_size >= len(self._ids):
            self.end()

    def result(self) -> np.ndarray:
        """Returns a copy, so that no caller holds another's rows."""
        if self.error:
            raise self.error
        answers = self._answers
        if len(answers) == 1:
            return answers.pop(0).copy()
        return np.concatenate([answers.pop(start) for start in sorted(answers)])


class Piece(NamedTuple):
    call: Call
    start: int
    ids: np.ndarray


class Pieces(NamedTuple):
    """Is one batch, with a piece from each of one or more calls."""

    number: int
    pieces: list[Piece]
