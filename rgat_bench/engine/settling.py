"""Puts into a batch what is known only as it runs: the latest changes, and its seeds' own times."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rgat_bench.backends.base import Batch
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.backlog import Backlog
from rgat_bench.graph.clock import OWN_TIME


def settled(batch: Batch, backlog: Backlog, node_types: Sequence[str]) -> Batch:
    """`node_types` has the type of the ids, or of each end of a pair.

    A pass reads the merged graph alone, and sees everything.
    """
    batch = replace(batch, is_settled=True)
    if batch.is_pass:
        return batch
    if batch.additions:
        batch.ids = _renumbered(batch, backlog.node_counts, node_types)
        batch.additions = tuple(_after(backlog, own) for own in batch.additions)
    elif backlog.applied:
        batch.additions = (backlog.applied,)
    if backlog.graph.clock:
        batch.times = _with_own_times(batch, backlog, node_types)
    return batch


def in_order_of_time(times: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Yields the places of each time that many seeds have, and then batches of all the others."""
    order = times.argsort(kind="stable")
    _, firsts, counts = np.unique(times[order], return_index=True, return_counts=True)
    is_common = counts >= size
    for first, count in zip(firsts[is_common], counts[is_common], strict=True):
        yield order[first : first + count]
    others = order[(~is_common).repeat(counts)]
    yield from (others[start : start + size] for start in range(0, len(others), size))


def _after(backlog: Backlog, own: Additions | None) -> Additions | None:
    if not own:
        return backlog.applied
    if own.first_counts != backlog.node_counts:
        own = own.renumbered(backlog.node_counts)
    both = backlog.changes.then(own) if backlog.changes else own
    needs_patches = backlog.graph.clock or both.removed
    return both._replace(grown=both.applied_to(backlog.graph)) if needs_patches else both


def _places_of(batch: Batch, call: int) -> np.ndarray | slice:
    return slice(None) if batch.calls is None or len(batch.additions) <= 1 else batch.calls == call


def _renumbered(batch: Batch, counts: dict[str, int], node_types: Sequence[str]) -> np.ndarray:
    """A lasting change may have taken the numbers that a waiting call gave its new nodes."""
    ids = batch.ids
    for call, own in enumerate(batch.additions):
        if own and own.first_counts != counts:
            ids = ids.copy()
            places = _places_of(batch, call)
            for end, node_type in zip(ids.reshape(len(ids), -1).T, node_types, strict=False):
                end[places] = own.moved(end[places], node_type, counts)
    return ids


def _with_own_times(batch: Batch, backlog: Backlog, node_types: Sequence[str]) -> np.ndarray | None:
    times = batch.times
    if times is None and not backlog.graph.times.keys() & {*node_types}:
        return None
    if times is not None and not (times == OWN_TIME).any():
        return times
    own = np.empty(len(batch.ids), np.int64)
    for call, additions in enumerate(batch.additions or [None]):
        graph = additions.applied_to(backlog.graph) if additions else backlog.graph
        places = _places_of(batch, call)
        own[places] = graph.own_times(node_types, batch.ids[places])
    return own if times is None else np.where(times == OWN_TIME, own, times)
