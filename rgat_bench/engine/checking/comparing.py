"""Compares one backend's answers with the oracle's, on the edges that the backend itself drew."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgat_bench.backends.base import Backend, Batch, Workload
from rgat_bench.engine.checking.oracle import Oracle
from rgat_bench.graph.clock import LATEST, OWN_TIME
from rgat_bench.graph.source import evenly_spaced
from rgat_bench.sampling.sampler import BATCH_NUMBER, NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph

_MOMENTS = 5
_Draw = tuple[np.ndarray, Subgraph]


class Comparison(NamedTuple):
    """Holds the compared samples of one batch."""

    seeds: np.ndarray
    places: np.ndarray
    found: Tensor
    expected: Tensor
    saw_draws: bool


class MalformedAnswerError(Exception):
    pass


class Comparer(NamedTuple):
    backend: Backend
    watched: NeighbourSampler
    """The backend was given this sampler."""
    sampler: NeighbourSampler
    """This draws what the backend should have drawn, where it is not seen to sample."""
    oracle: Oracle
    tolerance: float

    def compare(self, batches: list[np.ndarray], at_once: bool) -> list[Comparison]:
        """Reads the answers only after the last call, which must not have changed earlier ones."""

        def answer(number: int) -> Tensor:
            BATCH_NUMBER.set(number)
            seeds = batches[number].copy()
            if (times := moments_to_try(self.sampler, seeds)) is None:
                return torch.as_tensor(self.backend.predict(seeds))
            return torch.as_tensor(self.backend.answer_batch(Batch(seeds, times=times)))

        with _watching(self.watched) as drawn, ThreadPoolExecutor(len(batches)) as threads:
            outputs = list((threads.map if at_once else map)(answer, range(len(batches))))
        comparisons = []
        for number, (seeds, output) in enumerate(zip(batches, outputs, strict=True)):
            BATCH_NUMBER.set(number)
            comparisons.append(self._compare(seeds, output.cpu().clone(), drawn))
        return comparisons

    def _compare(self, seeds: np.ndarray, output: Tensor, drawn: list[_Draw]) -> Comparison:
        whole = self.sampler.sample(seeds, times=moments_to_try(self.sampler, seeds))
        places = self.oracle.places_to_compare(whole)
        classes = self.oracle.classes
        found = _well_formed(output, len(seeds), classes)[places]
        compared = seeds[places]
        # A backend may split its batch, or try several splits. Any that it drew may be the one.
        seen = [(ids, subgraph) for ids, subgraph in reversed(drawn) if np.isin(ids, seeds).all()]
        saw_draws = bool(seen) and np.isin(seeds, np.concatenate([ids for ids, _ in seen])).all()
        expected = torch.zeros(len(places), classes, dtype=torch.float64)
        best = torch.full([len(places)], torch.inf, dtype=torch.float64)
        for ids, subgraph in seen if saw_draws else [(seeds, whole)]:
            is_settled = (best <= self.tolerance * largest_logits(expected)).numpy()
            if len(rows := np.flatnonzero(np.isin(compared, ids) & ~is_settled)):
                within = places[rows] if np.array_equal(ids, seeds) else _first(ids, compared[rows])
                logits = self.oracle.logits(subgraph, within)
                gaps = errors(found[rows], logits)
                expected[rows] = torch.where((gaps <= best[rows])[:, None], logits, expected[rows])
                best[rows] = torch.minimum(best[rows], gaps)
        return Comparison(seeds, places, found, expected, bool(saw_draws))


def comparer_for(
    backend: Backend, workload: Workload, oracle: Oracle, tolerance: float
) -> Comparer:
    given = workload.sampler
    ours = NeighbourSampler(
        given.graph, given.seed_type, given.fanouts, given.disjoint, given.seed, given.fresh
    )
    return Comparer(backend, given, ours, oracle, tolerance)


def moments_to_try(sampler: NeighbourSampler, seeds: np.ndarray) -> np.ndarray | None:
    """Takes only a few, since each costs a pass. Only a lone seed is asked before its own time."""
    graph = sampler.graph
    if not graph.clock:
        return None
    some = np.unique(np.concatenate([t[evenly_spaced(len(t))] for t in graph.times.values()]))
    few = np.append(some[evenly_spaced(len(some), _MOMENTS)].clip(OWN_TIME + 1), LATEST)
    earliest = few.searchsorted(graph.node_times(sampler.seed_type, seeds)) * (len(seeds) > 1)
    return few[np.maximum(earliest, (seeds + np.arange(len(seeds))) % len(few))]


def largest_logits(logits: Tensor) -> Tensor:
    return logits.nan_to_num(0, 0, 0).abs().amax(1)


def typical_logit(batches: list[Comparison]) -> float:
    """Returns the median of the samples' largest logits, without those that are zero."""
    largest = torch.cat([torch.zeros(0), *(largest_logits(batch.expected) for batch in batches)])
    return float(largest[largest > 0].median()) if largest.any() else 1.0


def relative_errors(batch: Comparison, typical: float) -> Tensor:
    """Judges each sample by its own largest logit, so that one huge sample excuses no other.

    Logits that happen to cancel keep their terms' error, so no sample's scale is below `typical`.
    """
    return errors(batch.found, batch.expected) / largest_logits(batch.expected).clamp_min(typical)


def errors(found: Tensor, expected: Tensor) -> Tensor:
    """For a class, this is the least error in the logits that could have made it the largest."""
    if found.ndim == 2:
        is_same = (found == expected) | (found.isnan() & expected.isnan())  # -inf may mask a class
        gaps = (found - expected).abs().masked_fill(is_same, 0).amax(1)
    else:
        gaps = (expected.amax(1) - expected.gather(1, found[:, None])[:, 0]) / 2
    return gaps.nan_to_num(torch.inf, torch.inf)


def classes_in(found: Tensor) -> Tensor:
    return found.argmax(1) if found.ndim == 2 else found


def _first(ids: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    distinct, firsts = np.unique(ids, return_index=True)
    return firsts[np.searchsorted(distinct, wanted)]


def _well_formed(output: Tensor, seeds: int, classes: int) -> Tensor:
    if output.is_floating_point() and output.shape == (seeds, classes):
        return output.detach().double()
    if output.is_floating_point() or output.dtype == torch.bool or output.shape != (seeds,):
        raise MalformedAnswerError(
            f"the backend answered {seeds} seeds with {output.dtype} {list(output.shape)}, not "
            f"logits [{seeds}, {classes}] or integer classes [{seeds}]"
        )
    if not 0 <= output.long().min() <= output.long().max() < classes:
        raise MalformedAnswerError(f"the backend gave a class outside 0 to {classes - 1}")
    return output.long()


@contextmanager
def _watching(sampler: NeighbourSampler) -> Iterator[list[_Draw]]:
    """Notes the seeds and the result of each call of this one sampler."""
    drawn = []
    sample = sampler.sample

    def noted(seeds: np.ndarray, **when: Any) -> Subgraph:
        subgraph = sample(seeds, **when)
        if sampler.graph.clock:  # a draw that was made for the wrong time must not be trusted
            return subgraph
        # These are copies, since the backend may change its own.
        nodes, edges = deepcopy((subgraph.nodes, subgraph.edges))
        drawn.append((np.array(seeds), replace(subgraph, nodes=nodes, edges=edges)))
        return subgraph

    vars(sampler)["sample"] = noted
    try:
        yield drawn
    finally:
        del vars(sampler)["sample"]
