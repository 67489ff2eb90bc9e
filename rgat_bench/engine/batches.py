"""Joins pieces of requests into one batch, runs it, and hands each request its own answers."""

from collections.abc import Sequence

import numpy as np

from rgat_bench.backends.base import Batch, NotBriefError, Output
from rgat_bench.engine.answers import on_the_host
from rgat_bench.engine.requests import Answered, Piece, Stream
from rgat_bench.errors import RunError
from rgat_bench.sampling.sampler import BATCH_NUMBER


def answer_stream(stream: Stream, number: int, pieces: Sequence[Piece]) -> None:
    """The batch is one call to the backend, however many queries it holds."""
    try:
        ids = np.concatenate([piece.ids for piece in pieces])
        tags: list[int] = []
        for request, start, own in pieces:
            tags += request.tags[start : start + len(own)]
        BATCH_NUMBER.set(number)
        with stream.timer:
            output = pieces[0].request.backend.answer_batch(Batch(ids, is_measured=True))
        stream.receive(Answered(number, ids, tags, output))
    except BaseException as error:
        stream.end(error)


def answer_callers(number: int, pieces: Sequence[Piece], must_be_brief: bool = False) -> None:
    """Each caller gets what it would get alone, and only its own error.

    It raises `NotBriefError`, having answered nobody, if a batch that must be brief would not be.
    """
    first = pieces[0].request
    try:
        BATCH_NUMBER.set(number)
        batch = _joined(pieces, must_be_brief)
        rows = rows_of(first.backend.answer_batch(batch), batch.ids)
    except NotBriefError:
        raise
    except BaseException as error:
        if len(pieces) == 1:
            first.end(error)
            return
    else:
        _hand_out(rows, pieces)
        return
    if must_be_brief:
        raise NotBriefError
    for piece in pieces:  # to find whose fault it was
        answer_callers(number, [piece])


def rows_of(output: Output, ids: np.ndarray) -> np.ndarray:
    if (rows := on_the_host(output)).shape[:1] != ids.shape:
        raise RunError(f"the backend answered {len(ids)} ids with {list(rows.shape)}")
    return rows


def _joined(pieces: Sequence[Piece], must_be_brief: bool) -> Batch:
    if len(pieces) == 1:
        request, _, ids = pieces[0]
        return Batch(ids, None, (request.additions,) if request.additions else (), must_be_brief)
    ids = np.concatenate([piece.ids for piece in pieces])
    calls = np.arange(len(pieces)).repeat([len(piece.ids) for piece in pieces])
    additions = tuple(piece.request.additions for piece in pieces)
    return Batch(ids, calls, additions if any(additions) else (), must_be_brief)


def _hand_out(rows: np.ndarray, pieces: Sequence[Piece]) -> None:
    if len(pieces) == 1:
        pieces[0].request.answer(pieces[0].start, rows)
        return
    first = 0
    for request, start, ids in pieces:
        # It gets a copy, so that no caller holds another's rows.
        request.answer(start, rows[first : first + len(ids)].copy())
        first += len(ids)
