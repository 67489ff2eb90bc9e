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
        ids = np.concatenate([piece.ids for piece in pieces]) if pieces[1:] else pieces[0].ids
        tags: list[int] = []
        for piece in pieces:
            tags += piece.request.tags[piece.start : piece.start + len(piece.ids)]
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
    BATCH_NUMBER.set(number)
    if len(pieces) == 1:
        return _answer_alone(pieces[0], must_be_brief)
    try:
        batch = _joined(pieces, must_be_brief)
        rows = rows_of(pieces[0].request.backend.answer_batch(batch), batch.ids)
    except BaseException as error:
        if must_be_brief:
            raise NotBriefError from error
    else:
        return _hand_out(rows, pieces)
    for piece in pieces:  # to find whose fault it was
        _answer_alone(piece, must_be_brief=False)
    return None


def rows_of(output: Output, ids: np.ndarray) -> np.ndarray:
    rows = on_the_host(output)
    if not rows.ndim or len(rows) != len(ids):
        raise RunError(f"the backend answered {len(ids)} ids with {list(rows.shape)}")
    return rows


def _answer_alone(piece: Piece, must_be_brief: bool) -> None:
    request = piece.request
    batch = Batch(piece.ids, None, (request.additions,) if request.additions else (), must_be_brief)
    try:
        rows = rows_of(request.backend.answer_batch(batch), piece.ids)
    except NotBriefError:
        raise
    except BaseException as error:
        request.end(error)
    else:
        request.answer(piece.start, rows)


def _joined(pieces: Sequence[Piece], must_be_brief: bool) -> Batch:
    ids = np.concatenate([piece.ids for piece in pieces])
    calls = np.arange(len(pieces)).repeat([len(piece.ids) for piece in pieces])
    additions = tuple(piece.request.additions for piece in pieces)
    return Batch(ids, calls, additions if any(additions) else (), must_be_brief)


def _hand_out(rows: np.ndarray, pieces: Sequence[Piece]) -> None:
    end = 0
    for piece in pieces:
        start = end
        end = end + len(piece.ids)
        piece.request.answer(piece.start, rows[start:end].copy())  # so it holds no other's rows
