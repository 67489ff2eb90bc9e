"""Keeps each source's best targets in a heap, as their scores go by in the targets' order."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from rgat_bench.backends.fused.cpu.kernels.compiling import DRIVER_SOURCES, invoke
from rgat_bench.backends.fused.cpu.kernels.ranking import ScorePanel
from rgat_bench.backends.fused.cpu.pointers import compiled
from rgat_bench.graph.links import NO_TARGET
from rgat_bench.host.compiled import kept_kernel


class Excluded(NamedTuple):
    """Source `n` may not be given `own[n]`, nor the ascending `targets[starts[n]:ends[n]]`."""

    own: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    targets: np.ndarray


class Heaps(NamedTuple):
    """Has a row for each source, whose first place is the worst so far."""

    targets: np.ndarray
    scores: np.ndarray

    @classmethod
    def empty(cls, count: int, k: int) -> "Heaps":
        return cls(np.full((count, k), NO_TARGET), np.full((count, k), -np.inf, np.float32))


@compiled
def _is_worse(score: float, target: int, other_score: float, other_target: int) -> bool:
    return score < other_score or (score == other_score and target > other_target)


@compiled
def _replace_worst(heaps: Any, row: int, size: int, target: int, score: float) -> None:
    targets, scores = heaps.targets[row], heaps.scores[row]
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size:
            child += _is_worse(scores[child + 1], targets[child + 1], scores[child], targets[child])
        if not _is_worse(scores[child], targets[child], score, target):
            break
        targets[place], scores[place] = targets[child], scores[child]
        place = child
    targets[place], scores[place] = target, score


@compiled
def _offer(heaps: Any, excluded: Any, row: int, target: int, score: float) -> bool:
    """Says whether the score was good enough. A NaN never is, and nor is -inf."""
    if not _is_worse(heaps.scores[row, 0], heaps.targets[row, 0], score, target):
        return False
    known = excluded.targets[excluded.starts[row] : excluded.ends[row]]
    if target != excluded.own[row] and not _is_among(target, known):
        _replace_worst(heaps, row, heaps.scores.shape[1], target, score)
    return True


@compiled
def _is_among(target: int, ascending: Any) -> bool:
    low, size = 0, len(ascending)
    while size > 1:  # this has no branch to mispredict
        low += size // 2 * (ascending[low + size // 2] <= target)
        size -= size // 2
    return size > 0 and ascending[low] == target


@kept_kernel(DRIVER_SOURCES)
def offer_block(
    heaps: Any, excluded: Any, first_row: int, targets: np.ndarray, scores: np.ndarray
) -> None:
    """`scores` has a row for each of some sources, and a column for each of the targets."""
    for row in range(len(scores)):
        for place, target in enumerate(targets):
            _offer(heaps, excluded, first_row + row, target, scores[row, place])


@kept_kernel(DRIVER_SOURCES)
def offer_panels(
    heaps: Any,
    excluded: Any,
    first_row: int,
    sources: np.ndarray,
    panels: np.ndarray,
    allowed: np.ndarray,
    numbers: np.ndarray,
    kernel: int,
    height: int,
    weights: np.ndarray,
    has_sigmoid: bool,
) -> None:
    """`allowed` has a bit for each place of a panel. `numbers` has the places' ascending targets.

    It is empty if each place is its target. Once a sum has proved too low, so are all later ones
    that do not exceed it, and the kernel marks none of those.
    """
    _, depth, width = panels.shape
    count = len(sources)
    scores = np.empty((height, width), np.float32)
    marks = np.empty(height, np.uint64)
    thresholds = np.full(count, -np.inf, np.float32)
    for panel in range(len(panels)):
        for first in range(0, count if allowed[panel] else 0, height):
            block = min(height, count - first)
            arguments = ScorePanel(
                count=block,
                sources=sources.ctypes.data + first * sources.strides[0],
                panel=panels.ctypes.data + panel * panels.strides[0],
                depth=depth,
                weights=weights.ctypes.data,
                thresholds=thresholds.ctypes.data + 4 * first,
                scores=scores.ctypes.data,
                marks=marks.ctypes.data,
            )
            invoke(kernel, arguments)
            for row in range(first, first + block):
                left = marks[row - first] & allowed[panel]
                while left:
                    lane = np.int64(trailing_zeros(left))
                    left &= left - np.uint64(1)
                    total = scores[row - first, lane]
                    if total <= thresholds[row]:
                        continue
                    score = total + sources[row, depth]
                    if has_sigmoid:
                        score = np.float32(1 / (1 + math.exp(-np.float64(score))))
                    place = panel * width + lane
                    target = numbers[place] if len(numbers) else place
                    if not _offer(heaps, excluded, first_row + row, target, score):
                        thresholds[row] = total


@kept_kernel(DRIVER_SOURCES)
def put_in_order(heaps: Any) -> None:
    """Sorts each heap in place, best first."""
    for row in range(len(heaps.scores)):
        targets, scores = heaps.targets[row], heaps.scores[row]
        for last in range(len(scores) - 1, 0, -1):
            target, score = targets[last], scores[last]
            targets[last], scores[last] = targets[0], scores[0]
            _replace_worst(heaps, row, last, target, score)
