"""Compares one backend's answers with the oracle's, on the edges that the backend itself drew."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgat_bench.backends.base import Backend
from rgat_bench.runtime.verification.oracle import Oracle
from rgat_bench.runtime.verification.result import CaseResult, WorstSample
from rgat_bench.sampling.batch_number import BATCH_NUMBER
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph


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

    def compare(self, seeds: np.ndarray, number: int) -> Comparison:
        BATCH_NUMBER.set(number)
        with _watching(self.watched) as drawn:
            output = torch.as_tensor(self.backend.predict(seeds.copy())).cpu().clone()
        whole = self.sampler.sample(seeds)
        places = self.oracle.places_to_compare(whole)
        seen = [(ids, subgraph) for ids, subgraph in drawn if np.isin(seeds[places], ids).any()]
        saw_draws = bool(seen) and np.isin(seeds, np.concatenate([ids for ids, _ in seen])).all()
        first = self.oracle.logits(whole, places[:1])
        found = _well_formed(output, len(seeds), first.shape[1])[places]
        expected = torch.full((len(places), first.shape[1]), torch.nan, dtype=torch.float64)
        best = torch.full([len(places)], torch.inf, dtype=torch.float64)
        # A backend may split its batch, or try several splits. Any that it drew may be the one.
        for ids, subgraph in reversed(seen if saw_draws else [(seeds, whole)]):
            is_settled = best <= self.tolerance * expected.nan_to_num().abs().max()
            rows = np.flatnonzero(np.isin(seeds[places], ids) & ~is_settled.numpy())
            if len(rows):
                within = (
                    places[rows] if np.array_equal(ids, seeds) else _first(ids, seeds[places[rows]])
                )
                logits = self.oracle.logits(subgraph, within)
                gaps = errors(found[rows], logits)
                is_better = gaps <= best[rows]
                best[rows] = torch.minimum(best[rows], gaps)
                expected[rows] = torch.where(is_better[:, None], logits, expected[rows])
        return Comparison(seeds, places, found, expected, bool(saw_draws))


def errors(found: Tensor, expected: Tensor) -> Tensor:
    """For a class, this is the least error in the logits that could have made it the largest."""
    if found.ndim == 2:
        gaps = (found - expected).abs().amax(1)
    else:
        gaps = (expected.amax(1) - expected.gather(1, found[:, None])[:, 0]) / 2
    return gaps.nan_to_num(torch.inf, torch.inf)


def summarised(name: str, batches: list[Comparison], scale: float, tolerance: float) -> CaseResult:
    batch = max(batches, key=lambda each: float(errors(each.found, each.expected).max()))
    largest, row = errors(batch.found, batch.expected).max(0)
    error = min(float(largest) / scale, torch.finfo().max)  # JSON has no infinity
    worst = WorstSample(
        node=int(batch.seeds[place := int(batch.places[int(row)])]),
        place=place,
        batch_size=len(batch.seeds),
        expected_class=int(batch.expected[row].argmax()),
        found_class=int(_classes(batch.found)[row]),
    )
    return CaseResult(
        name=name,
        samples=sum(len(each.places) for each in batches),
        agreeing=sum(int((_classes(b.found) == b.expected.argmax(1)).sum()) for b in batches),
        largest_error=error,
        passed=error <= tolerance,
        worst=worst,
    )


def _classes(found: Tensor) -> Tensor:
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
def _watching(sampler: NeighbourSampler) -> Iterator[list[tuple[np.ndarray, Subgraph]]]:
    """Notes the seeds and the result of each call of this one sampler."""
    drawn, sample = [], sampler.sample

    def noted(seeds: np.ndarray) -> Subgraph:
        subgraph = sample(seeds)
        drawn.append((np.array(seeds), subgraph))
        return subgraph

    vars(sampler)["sample"] = noted
    try:
        yield drawn
    finally:
        del vars(sampler)["sample"]
