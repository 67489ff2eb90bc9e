"""Adds the mirror of each edge, in the relation where PyG's `ToUndirected` has put the others'."""

from collections.abc import Collection

import numpy as np

from rgat_bench.errors import InputError
from rgat_bench.graph.topology import Relation, edge_keys

Origins = list[tuple[Relation, np.ndarray]]
"""Says where a relation's edges come from: some places of each of some given edge indices."""


def with_mirrors(
    edges: dict[Relation, np.ndarray], relations: Collection[Relation]
) -> tuple[dict[Relation, np.ndarray], dict[Relation, Origins]]:
    """A mirror that is given already is not added again, so a self-loop stays one edge."""
    found = dict(edges)
    origins = {relation: [(relation, np.arange(e.shape[1]))] for relation, e in edges.items()}
    for relation, given in edges.items():
        mirror = _mirror_of(relation, relations)
        present = edges.get(mirror, given[:, :0])
        places = np.flatnonzero(~np.isin(edge_keys(*given[::-1]), edge_keys(*present)))
        found[mirror] = np.ascontiguousarray(np.hstack([present, given[::-1, places]]))
        origins.setdefault(mirror, []).append((relation, places))
    return found, origins


def _mirror_of(relation: Relation, relations: Collection[Relation]) -> Relation:
    source, name, target = relation
    for each in (relation.reversed(), Relation(target, name.removeprefix("rev_"), source)):
        if each in relations:
            return each
    raise InputError(
        f"add_reverse needs the relation {tuple(relation.reversed())}, which the graph lacks; give "
        "the reverse edges yourself"
    )
