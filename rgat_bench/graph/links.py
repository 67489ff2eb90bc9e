"""Says what can be asked about the links of one relation, and which relation is meant."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rgat_bench.errors import InputError
from rgat_bench.graph.topology import Relation

PAIRS = "edge_label_index"
"""PyG gives this name to the pairs of nodes that are to be scored."""
NO_TARGET = -1
RANKED = np.dtype([("target", np.int64), ("score", np.float32)], align=True)
"""A recommendation has one of these for each place. An empty place has `NO_TARGET` and -inf."""


@dataclass(frozen=True)
class PairScores:
    """Asks for the decoder's outputs. Each id is then a row of a source and a target."""


@dataclass(frozen=True, eq=False)
class BestTargets:
    """Asks for each source's best targets, as a row of `RANKED`."""

    k: int
    include_known: bool = False
    candidates: np.ndarray | None = None
    """Lists the targets that may be recommended. By default all may."""

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, BestTargets)
            and (self.k, self.include_known) == (other.k, other.include_known)
            and self.candidates is other.candidates
        )


Wanted = PairScores | BestTargets


def chosen_relation(
    named: Sequence[str], relations: Sequence[Relation], with_pairs: Sequence[Relation]
) -> Relation:
    """Takes a relation's three parts, its name alone, or nothing for the default."""
    every = list(dict.fromkeys([*relations, *with_pairs]))
    fitting = [each for each in every if tuple(named) in (each, (each.name,))]
    mirrors = {each.reversed() for each in every}
    originals = [each for each in every if each not in mirrors]
    fitting = fitting if named else list(with_pairs) or originals
    if len(fitting) == 1:
        return fitting[0]
    listed = "; ".join(",".join(each) for each in fitting or every)
    if not fitting:
        raise InputError(f"the graph has no relation {','.join(named)}, only {listed}")
    raise InputError(f"choose the relation whose links are scored with --link: {listed}")
