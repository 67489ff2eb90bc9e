"""Trims graphs to fit a budget. The last nodes and edges are removed first, and seeds never are."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rgat_bench.errors import InputError
from rgat_bench.padding.attributes import Owners, store_of
from rgat_bench.padding.size import AnyData, BatchPart, counts_of, stores_of
from rgat_bench.padding.values import Attribute, attributes_of


def trim(
    graphs: Sequence[AnyData], part: BatchPart, excess: int, owners: Owners
) -> list[AnyData] | None:
    """Removes `excess` members from the largest graphs, or returns None if it cannot."""
    counts = np.array([counts_of([graph])[part] for graph in graphs])
    # PyG's loaders put the seeds first, and their number in `batch_size`.
    seeds = [stores_of(graph)[part].get("batch_size", 0) for graph in graphs]
    spare = counts - (np.array(seeds) if part.level == "nodes" else 0)
    if spare.sum() < excess:
        return None
    holders = np.repeat(np.arange(len(graphs)), spare)
    ranks = np.concatenate([np.arange(count) for count in spare])
    cut = np.bincount(holders[np.argsort(ranks, kind="stable")[-excess:]], minlength=len(graphs))
    kept = (counts - cut).tolist()
    return [_truncated(graph, part, n, owners) for graph, n in zip(graphs, kept, strict=True)]


def _truncated(whole: AnyData, part: BatchPart, count: int, owners: Owners) -> AnyData:
    graph = copy.copy(whole)
    stores = stores_of(graph)

    def keep_members(of: BatchPart, members: Tensor) -> None:
        for name in [name for (_, name), owner in owners.items() if owner == of]:
            stores[of][name] = Attribute(graph, stores[of], name).selected(members)

    keep_members(part, torch.arange(count))
    if part.level == "nodes":
        stores[part].num_nodes = count
        for edges in [other for other in stores if other.level == "edges"]:
            ends = [end == part for end in edges.ends()]
            keep_members(edges, (stores[edges].edge_index[ends] < count).all(0).nonzero()[:, 0])
        _check_ids(whole, graph)
    return graph


def _check_ids(whole: AnyData, trimmed: AnyData) -> None:
    """Refuses the id of a removed node, which would point into the next graph of the batch."""
    for after in attributes_of(trimmed):
        before = Attribute(whole, store_of(whole, after.store._key), after.name)
        for name, leaf in after.leaves():
            kept = after.increment(name, leaf)
            had = before.increment(name, leaf)
            if (kept < had).any():
                ids = torch.as_tensor(leaf).cpu()
                if ((kept <= ids) & (ids < had)).any():
                    raise InputError(f"{after} names a node that trimming would remove")
