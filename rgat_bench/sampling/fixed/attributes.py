"""Which attributes of PyG graphs run along nodes, and which along edges."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from torch import Tensor

from rgat_bench.sampling.fixed.size import AnyData, Part, counts_of, stores_of

Attributes = dict[Part, dict[str, int]]
"""For each part, its attributes' names and the dimension that counts its members."""


def find_attributes(graphs: Sequence[AnyData], of_graphs: Collection[str]) -> Attributes:
    """By their sizes in all the graphs. Where nodes and edges both match, the name decides."""
    first, found = graphs[0], defaultdict[Part, dict[str, int]](dict)
    stores, counts = [stores_of(g) for g in graphs], [counts_of([g]) for g in graphs]
    owners: dict[tuple[int, str], tuple[Part, int]] = {}
    for part, store in stores[0].items():
        for name, value in store.items():
            if name in of_graphs or not isinstance(value, Tensor) or not value.dim():
                continue
            dim = first.__cat_dim__(name, value, store)
            sizes = (
                (s[part][name].shape[dim], n[part]) for s, n in zip(stores, counts, strict=True)
            )
            if dim is None or any(size != count for size, count in sizes):
                continue
            if (id(store), name) not in owners or name.startswith(("edge", "e_")):
                owners[id(store), name] = part, dim
    for (_, name), (part, dim) in owners.items():
        found[part][name] = dim
    return found
