"""Joins pieces of requests into one batch, runs it, and hands each request its own answers."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from rgat_bench.backends.base import Batch, NotHereError, Output
from rgat_bench.engine.answers import on_the_host
from rgat_bench.engine.requests import Answered, Here, Piece, Stream
from rgat_bench.errors import RunError
from rgat_bench.graph.clock import OWN_TIME
from rgat_bench.sampling.sampler import BATCH_NUMBER


def answer_stream(stream: Stream, number: int, pieces: Sequence[Piece]) -> None:
    """The batch is one call to the backend, however many queries it holds."""
    try:
        ids = np.concatenate([piece.ids for piece in pieces]) if pieces[1:] else pieces[0].ids
        tags = tags_of(pieces)
        BATCH_NUMBER.set(number)
        first = pieces[0].request
        times = None if first.times is None else _times_of(pieces)
        with stream.timer:
            batch = Batch(ids, is_measured=True, wanted=first.wanted, times=times)
            output = first.backend.answer_batch(batch)
        stream.receive(Answered(number, ids, tags, output))
    except BaseException as error:
        stream.end(error)


def tags_of(pieces: Sequence[Piece]) -> list[int]:
    tags: list[int] = []
    for piece in pieces:
        tags += piece.request.tags[piece.start : piece.start + len(piece.ids)]
    return tags


def answer_callers(number: int, pieces: Sequence[Piece], here: Here = "never") -> None:
    """Each caller gets what it would get alone, and only its own error.

    On a caller's thread it may raise `NotHereError`, having answered nobody.
    """
    BATCH_NUMBER.set(number)
    if len(pieces) == 1:
        return _answer_alone(pieces[0], here)
    try:
        batch = _joined(pieces, here)
        rows = rows_of(pieces[0].request.backend.answer_batch(batch), batch.ids)
        answers = _split(rows, pieces)
    except BaseException as error:
        if here != "never":
            raise NotHereError from error
    else:
        for piece, own_rows in zip(pieces, answers, strict=True):
            piece.request.answer(piece.start, own_rows)
        return None
    for piece in pieces:  # to find whose fault it was
        _answer_alone(piece, "never")
    return None


def rows_of(output: Output, ids: np.ndarray) -> np.ndarray:
    rows = on_the_host(output)
    if not rows.ndim or len(rows) != len(ids):
        raise RunError(f"the backend answered {len(ids)} ids with {list(rows.shape)}")
    return rows


def _answer_alone(piece: Piece, here: Here) -> None:
    request = piece.request
    additions = (request.additions,) if request.additions else ()
    batch = Batch(piece.ids, None, additions, here != "never", here == "if brief")
    batch.wanted = request.wanted
    if request.times is not None:
        batch.times = piece.times
    try:
        rows = rows_of(request.backend.answer_batch(batch), piece.ids)
    except NotHereError:
        raise
    except BaseException as error:
        request.end(error)
    else:
        request.answer(piece.start, rows)


def _joined(pieces: Sequence[Piece], here: Here) -> Batch:
    ids = np.concatenate([piece.ids for piece in pieces])
    calls = np.arange(len(pieces)).repeat([len(piece.ids) for piece in pieces])
    additions = tuple(piece.request.additions for piece in pieces)
    additions = additions if any(additions) else ()
    wanted = pieces[0].request.wanted
    times = _times_of(pieces) if any(p.request.times is not None for p in pieces) else None
    is_here, is_brief = here != "never", here == "if brief"
    return Batch(ids, calls, additions, is_here, is_brief, wanted=wanted, times=times)


def _times_of(pieces: Sequence[Piece]) -> np.ndarray:
    return np.concatenate(
        [np.full(len(p.ids), OWN_TIME) if (times := p.times) is None else times for p in pieces]
    )


def _split(rows: np.ndarray, pieces: Sequence[Piece]) -> list[np.ndarray]:
    """Copies each piece's rows, so that no caller's answer holds another's."""
    ends = list(accumulate(len(piece.ids) for piece in pieces))
    return [rows[start:end].copy() for start, end in pairwise([0, *ends])]
