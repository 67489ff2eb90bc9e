"""Runs a module on the whole graph as it stood at each seed's time."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from rgat_bench.graph.topology import Owner
from rgat_bench.importing.probes import Probe


def outputs_as_of(
    run: Callable[[Probe], Tensor],
    whole: Probe,
    times: Mapping[Owner, np.ndarray],
    seed_type: str,
    seeds: np.ndarray,
    moments: np.ndarray,
) -> Tensor:
    """`times` has the moments of the nodes, or of the edges in the order of `whole`."""
    places, parts = [], []
    for moment, own in _passes(times.get(seed_type), seeds, moments):
        snapshot, numbers = _snapshot(whole, times, moment, seed_type, seeds[own])
        parts.append(run(snapshot)[numbers])
        places.append(own)
    return torch.cat(parts)[np.concatenate(places).argsort()]


def _passes(
    own_times: np.ndarray | None, seeds: np.ndarray, moments: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """A seed that is later than its moment is present only in a pass of its own."""
    early = np.where(own_times[seeds] > moments, seeds, -1) if own_times is not None else 0 * seeds
    order = np.lexsort((early, moments))
    is_new = (moments[order][1:] != moments[order][:-1]) | (np.diff(early[order]) != 0)
    for places in np.split(order, np.flatnonzero(is_new) + 1):
        yield moments[places[0]], places


def _snapshot(
    whole: Probe, times: Mapping[Owner, np.ndarray], moment: int, seed_type: str, seeds: np.ndarray
) -> tuple[Probe, Tensor]:
    """Also returns the seeds' numbers in it."""
    device = whole.x[seed_type].device
    exists: dict[Owner, Tensor] = {
        owner: torch.from_numpy(
            times[owner] <= moment if owner in times else np.ones(count, bool)
        ).to(device)
        for owner, count in whole.counts.items()
    }
    kept = exists | {seed_type: exists[seed_type].clone()}
    kept[seed_type][seeds] = True
    numbers = {name: kept[name].cumsum(0) - 1 for name in whole.x}
    edges = {}
    for relation, (sources, targets) in whole.edge_index.items():
        counts = (
            exists[relation] & exists[relation.source][sources] & kept[relation.target][targets]
        )
        kept[relation] = counts
        ends = numbers[relation.source][sources[counts]], numbers[relation.target][targets[counts]]
        edges[relation] = torch.stack(ends)
    x = {name: rows[kept[name]] for name, rows in whole.x.items()}
    attributes = {key: rows[kept[key.owner]] for key, rows in whole.attributes.items()}
    return Probe(x, edges, attributes), numbers[seed_type][seeds]
