"""Checks scores and recommendations against the module's own call, which is never split."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import torch

from rgat_bench.analysis.verify_result import CaseResult
from rgat_bench.backends.base import Batch
from rgat_bench.engine.local_backend import LocalBackend
from rgat_bench.graph.clock import LATEST
from rgat_bench.graph.links import NO_TARGET, BestTargets, PairScores, Wanted
from rgat_bench.graph.source import evenly_spaced

_SOURCES = 4
_Scorer = Callable[[np.ndarray], np.ndarray]


def link_cases(local: LocalBackend, tolerance: float) -> Iterator[CaseResult]:
    """Has none if fan-outs drop edges, or if the whole graph does not fit."""
    task = local.choices.dataset.task
    with suppress(_NoOwnScoresError):
        if isinstance(task.wanted, BestTargets):
            sources = task.samples[evenly_spaced(len(task.samples), _SOURCES)]
            yield _recommendations(local, sources, task.wanted, tolerance)
        else:
            pairs = task.samples[evenly_spaced(len(task.samples), local.workload.max_batchsize)]
            expected = _own_scores(local, pairs)
            found = _answer(local, pairs, PairScores())
            yield _case("pairs", _errors(found, expected).max(1), tolerance)


class _NoOwnScoresError(Exception):
    pass


def _answer(local: LocalBackend, ids: np.ndarray, wanted: Wanted) -> np.ndarray:
    """The encoders' own cases have tried other times."""
    times = np.full(len(ids), LATEST) if local.choices.dataset.clock else None
    return local.links.answer_batch(Batch(ids, is_measured=True, wanted=wanted, times=times))


def _own_scores(local: LocalBackend, pairs: np.ndarray) -> np.ndarray:
    links = local.choices.links
    dataset = local.choices.dataset
    readers = {name: dataset.given_rows(name) for name in dataset.node_counts}

    def rows_of(node_type: str) -> torch.Tensor:
        if (rows := links.encoders[node_type].whole_graph_output(dataset, readers)) is None:
            raise _NoOwnScoresError
        return rows.float()

    source, _, target = links.relation
    if links.own_scores:
        return links.own_scores(pairs, lambda: rows_of(source))
    assert links.decoder
    tables = rows_of(source), rows_of(target)
    pieces = torch.from_numpy(pairs).split(1 << 16)
    return np.concatenate([links.decoder(tables[0][p[:, 0]], tables[1][p[:, 1]]) for p in pieces])


def _recommendations(
    local: LocalBackend, sources: np.ndarray, wanted: BestTargets, tolerance: float
) -> CaseResult:
    """Targets whose scores are close may change places, so it compares each place's score."""
    relation = local.choices.links.relation
    graph = local.choices.dataset.graph
    count = graph.node_counts[relation.target]
    stored = graph.adjacency.get(relation)
    found = _answer(local, sources, wanted)
    errors = []
    for source, best in zip(sources, found, strict=True):
        pairs = np.stack([np.full(count, source), np.arange(count)], 1)
        own = _own_scores(local, pairs)[:, 0]
        largest = np.abs(own[np.isfinite(own)]).max(initial=0)
        is_allowed = ~np.isnan(own)
        if wanted.candidates is not None:
            is_allowed &= np.isin(pairs[:, 1], wanted.candidates)
        if not wanted.include_known:
            is_allowed &= (pairs[:, 1] != source) | (relation.source != relation.target)
            if stored:
                edges = np.flatnonzero(stored.sources == source)
                is_allowed[stored.offsets.searchsorted(edges, "right") - 1] = False
        scores = np.append(np.where(is_allowed, own, -np.inf), np.full(wanted.k, -np.inf))
        expected = -np.sort(-scores)[: wanted.k]
        of_found = np.where(best["target"] == NO_TARGET, -np.inf, scores[best["target"]])
        compared = _errors(np.stack([of_found, best["score"]]), expected, largest)
        errors.append(compared.max())
    return _case("recommendations", np.array(errors), tolerance)


def _errors(found: np.ndarray, expected: np.ndarray, largest: float | None = None) -> np.ndarray:
    largest = largest or np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1
    is_same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    with np.errstate(invalid="ignore"):
        return np.where(
            is_same, 0, np.nan_to_num(np.abs(found - expected) / largest, nan=1, posinf=1)
        )


def _case(name: str, errors: np.ndarray, tolerance: float) -> CaseResult:
    error = float(errors.max())
    return CaseResult(
        name=name,
        samples=len(errors),
        agreeing=int((errors <= tolerance).sum()),
        largest_error=error,
        passed=error <= tolerance,
    )
