"""Cuts graphs down to a budget. The last nodes and edges go first, and seeds never do."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rgat_bench.sampling.fixed.attributes import Attributes
from rgat_bench.sampling.fixed.size import AnyData, Part, counts_of, stores_of


def trim(
    graphs: Sequence[AnyData], part: Part, excess: int, attributes: Attributes
) -> list[AnyData] | None:
    """Takes from the largest graphs. None if too little can be spared."""
    counts = np.array([counts_of([graph])[part] for graph in graphs])
    # PyG's loaders put the seeds first, and their number in `batch_size`.
    seeds = [stores_of(graph)[part].get("batch_size", 0) for graph in graphs]
    spare = counts - (np.array(seeds) if part.level == "nodes" else 0)
    if spare.sum() < excess:
        return None
    owners = np.repeat(np.arange(len(graphs)), spare)
    ranks = np.concatenate([np.arange(count) for count in spare])
    cut = np.bincount(owners[np.argsort(ranks, kind="stable")[-excess:]], minlength=len(graphs))
    kept = (counts - cut).tolist()
    return [_first(graph, part, n, attributes) for graph, n in zip(graphs, kept, strict=True)]


def _first(graph: AnyData, part: Part, count: int, attributes: Attributes) -> AnyData:
    graph = copy.copy(graph)
    stores = stores_of(graph)

    def keep(of: Part, members: Tensor) -> None:
        for name, dim in attributes[of].items():
            stores[of][name] = stores[of][name].index_select(dim, members)

    keep(part, torch.arange(count))
    if part.level == "nodes":
        stores[part].num_nodes = count
        for edges in [other for other in stores if other.level == "edges"]:
            ends = [end == part for end in edges.ends()]
            keep(edges, (stores[edges].edge_index[ends] < count).all(0).nonzero()[:, 0])
    return graph
