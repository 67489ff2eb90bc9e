"""Packs what a term reads of its edges, once. None of it depends on the nodes' features."""

from collections.abc import Callable, Hashable

import numpy as np
from torch import Tensor

from rgat_bench.backends.fused.cpu.memory import Arena
from rgat_bench.backends.fused.cpu.pointers import address_of
from rgat_bench.backends.fused.cpu.records import (
    CONSTANT_LOOP,
    MEAN_LOOP,
    SUMMED_LOOP,
    WHOLE_SHARE,
    EdgeData,
)
from rgat_bench.graph.clock import LATEST
from rgat_bench.graph.source import evenly_spaced
from rgat_bench.graph.topology import Attribute, Graph, Relation
from rgat_bench.host.compiled import kept_kernel
from rgat_bench.network.description import Aggregator, Column, Term
from rgat_bench.network.edges import as_rows, degree_factors
from rgat_bench.sampling.kernels import all_inverse_roots

_PIECE_EDGES = 1 << 22
_COUNTED_EDGES = 4096
_NO_WEIGHTS = np.empty(0, np.float32)
_LOOP_RULES: dict[object, int] = {"sum": SUMMED_LOOP, "mean": MEAN_LOOP}


class EdgePacker:
    """Terms that read the same array share it, and a contiguous fp32 one is read where it lies."""

    def __init__(self, graph: Graph, arena: Arena) -> None:
        self._graph = graph
        self._arena = arena
        self._arrays: dict[Hashable, np.ndarray] = {}

    def pack(self, term: Term, arranged: Callable[[Tensor], Tensor]) -> EdgeData:
        """`arranged` pads the last dimension of the features' weights."""
        rules, relation = term.edges, term.relation
        if relation and term.aggregator == Aggregator.NORMALISED and not rules.operations():
            roots = self._kept((relation, term.self_loops), lambda: self._roots(term, relation))
            return EdgeData(inverse_roots=address_of(roots))
        if not (relation and rules.operations()):
            return EdgeData()
        data = EdgeData(
            is_used=1,
            weights=address_of(self._column(relation, rules.weights)) if rules.weights else 0,
            drops_loops=term.self_loops and rules.stored_loops != "kept",
            loop_weight=self._arena.store_float(rules.loop_weight),
        )
        if rules.types:
            types = self._column(relation, rules.types)
            some = types[evenly_spaced(len(types), _COUNTED_EDGES)]
            share = (
                WHOLE_SHARE * (1 + np.count_nonzero(some == rules.wanted_type)) // (1 + len(some))
            )
            data = data._replace(
                types=address_of(types), wanted_type=rules.wanted_type, wanted_share=int(share)
            )
        if term.aggregator == Aggregator.NORMALISED:
            roots, loops = self._kept(
                (relation, term.self_loops, rules), lambda: self._factors(term, relation)
            )
            data = data._replace(inverse_roots=address_of(roots), loop_weights=address_of(loops))
        if features := rules.features:
            attribute = Attribute(relation, features.attribute)
            rows = self._kept(attribute, lambda: as_rows(self._graph.attributes[attribute]))
            data = data._replace(
                features=address_of(rows),
                feature_width=rows.shape[1],
                projection=self._arena.store(arranged(features.weights.T)),
                loop_rule=_LOOP_RULES.get(features.loop, CONSTANT_LOOP),
                loop_fill=self._arena.store_float(
                    0 if isinstance(features.loop, str) else features.loop
                ),
                joins_messages=features.joins_messages,
            )
        return data

    def has_negative_weights(self, term: Term) -> bool:
        if not (term.relation and term.edges.weights):
            return False
        return bool(self._column(term.relation, term.edges.weights).min(initial=0) < 0)

    def _column(self, relation: Relation, column: Column) -> np.ndarray:
        values = self._graph.attributes[Attribute(relation, column.attribute)]
        return self._kept((relation, *column), lambda: as_rows(values)[:, column.number])

    def _roots(self, term: Term, relation: Relation) -> np.ndarray:
        """Finding a node's stored self-loops during a batch would cost more than its sum does."""
        if relation in self._graph.times:
            return self._factors(term, relation)[0].copy()
        self._graph.require_sound()
        return all_inverse_roots(*self._graph.edges_of(relation), term.self_loops)

    def _factors(self, term: Term, relation: Relation) -> np.ndarray:
        self._graph.require_sound()
        offsets, sources = self._graph.adjacency[relation]
        if relation in self._graph.times:
            rules = term.edges
            weights = self._column(relation, rules.weights) if rules.weights else _NO_WEIGHTS
            drops_loops = term.self_loops and rules.stored_loops != "kept"
            loops = (
                float(rules.loop_weight * term.self_loops),
                drops_loops,
                rules.stored_loops == "last",
            )
            return _factors_over_time(offsets, sources, weights, *loops)
        cuts = offsets.searchsorted(np.arange(_PIECE_EDGES, offsets[-1], _PIECE_EDGES))
        pieces = np.split(np.arange(len(offsets) - 1), cuts)
        factors = (
            degree_factors(self._graph, term, ids, np.full(len(ids), LATEST)) for ids in pieces
        )
        return np.hstack([np.array(each[:2], np.float32) for each in factors])

    def _kept(self, key: Hashable, make: Callable[[], np.ndarray]) -> np.ndarray:
        if key not in self._arrays:
            self._arrays[key] = np.ascontiguousarray(make(), np.float32)
        return self._arrays[key]


@kept_kernel()
def _factors_over_time(
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    loop_weight: float,
    drops_loops: bool,
    takes_last_loop: bool,
) -> np.ndarray:
    """Gives what `degree_factors` does for each node, before its edges and after each of them."""
    factors = np.empty((2, len(offsets) - 1 + len(sources)), np.float32)
    for node in range(len(offsets) - 1):
        total = 0.0
        loop = loop_weight
        for edge in range(offsets[node] - 1, offsets[node + 1]):
            if edge >= offsets[node]:
                weight = weights[edge] if len(weights) else 1.0
                if not (drops_loops and sources[edge] == node):
                    total += weight
                elif takes_last_loop:
                    loop = weight
            factors[0, edge + node + 1] = 1 / np.sqrt(total + loop) if total + loop else 0
            factors[1, edge + node + 1] = loop
    return factors
