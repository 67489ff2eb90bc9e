"""Builds a network from the sums, products and activations that a module applies to its rows.

A result stays a sum of terms for as long as it can, so that one update computes all of it. It is
stored as a table only when something must read it.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rgat_bench.network.copies import Copy, Weights, as_matrix
from rgat_bench.network.description import (
    FEATURES,
    NO_ACTIVATION,
    Aggregator,
    Network,
    Term,
    Update,
    copied_scale,
)
from rgat_bench.network.rowwise import Constant, RowOperation

_MAX_FOLDED_CATEGORIES = 4096  # a larger embedding is not multiplied by the layer after it


class UnsupportedError(Exception):
    """The module does something that a network cannot describe. The message says what."""


@dataclass(eq=False)
class TracedRows:
    """Stands for a tensor that has one row for each node of a type. Its constants are float64."""

    node_type: str
    bias: Tensor
    terms: list[Term] = field(default_factory=list)
    heads: int = 1
    operations: tuple[RowOperation, ...] = ()
    layer: int | None = None
    """Is set once the rows are stored. Until they are arranged, each table has its own layer."""

    @property
    def width(self) -> int:
        return len(self.bias)

    @property
    def is_input(self) -> bool:
        return self.layer is not None and self.layer <= FEATURES

    @property
    def has_attention(self) -> bool:
        return any(term.reads_targets for term in self.terms)


def exact(values: Any) -> Any:
    """Takes a tensor or a `Copy`, which is in float64 already."""
    return values if isinstance(values, Copy) else values.detach().double()


def zeros(width: int) -> Tensor:
    return torch.zeros(width, dtype=torch.float64)


class Algebra:
    def __init__(
        self, through: Callable[[Callable[[Tensor], Tensor], TracedRows], TracedRows]
    ) -> None:
        """`through` describes what a part of a layer, such as GIN's network, does to some rows."""
        self.through = through
        self._stored: list[TracedRows] = []
        self.inputs: list[str] = []

    def attribute(self, owner: str, name: str, width: int) -> TracedRows:
        """Stands for an attribute. The owner of one that belongs to edges is no node type."""
        if name not in self.inputs:
            self.inputs.append(name)
        return TracedRows(owner, zeros(width), layer=FEATURES - 1 - self.inputs.index(name))

    def columns_in(self, rows: TracedRows) -> tuple[int, list[int]]:
        """Returns the layer and the numbers of the input's columns that these rows are."""
        if rows.is_input:
            return self.stored(rows), list(range(rows.width))
        if len(rows.terms) == 1 and not (rows.operations or rows.bias.any()):
            (term,) = rows.terms
            layer = term.source_layer
            is_selection = isinstance(term.weights, Copy) and (term.weights.scales == 1).all()
            is_own = term.aggregator == Aggregator.OWN
            if is_own and is_selection and layer is not None and layer <= FEATURES:
                return layer, term.weights.columns.tolist()
        raise UnsupportedError("is given categories or edges' data that the model has computed")

    def select(self, rows: TracedRows, columns: list[int]) -> TracedRows:
        if columns == list(range(rows.width)):
            return rows
        return self.linear(rows, Copy.of(columns, rows.width))

    def look_up(self, categories: TracedRows, table: Tensor) -> list[TracedRows]:
        """Returns the table's rows for each column of the categories."""
        layer, columns = self.columns_in(categories)
        weights = exact(table).T
        terms = (
            Term(Aggregator.LOOKUP, weights, source_layer=layer, column=each) for each in columns
        )
        return [TracedRows(categories.node_type, zeros(len(weights)), [term]) for term in terms]

    def joined(self, aggregator: Aggregator, parts: list[TracedRows]) -> TracedRows:
        """Multiplies the parts, or takes their maximum. A part of one column applies to all."""
        width = max(part.width for part in parts)
        terms = list[Term]()
        for part in parts:
            if part.node_type != parts[0].node_type or part.width not in (1, width):
                raise UnsupportedError("combines rows of different node types or widths")
            if part.width < width:
                part = self.linear(part, Copy.of([0] * width, 1))
            if part.is_input or part.heads > 1:  # kernels join only rows that are laid out alike
                part = self.linear(part, Copy.whole(width))
            terms.append(
                Term(
                    aggregator if terms else Aggregator.OWN,
                    Copy.whole(width),
                    source_layer=self.stored(part),
                )
            )
        self.stored(
            rows := TracedRows(parts[0].node_type, zeros(width), terms)
        )  # no sum may precede it
        return rows

    def stored(self, rows: TracedRows) -> int:
        """Returns the layer from which a term can read these rows."""
        if rows.layer is None:
            rows.layer = len(self._stored)
            self._stored.append(rows)
        return rows.layer

    def linear(self, rows: TracedRows, weights: Weights, bias: Tensor | None = None) -> TracedRows:
        """Multiplies the matrices of linear layers that follow one another."""
        weights = exact(weights)
        bias = zeros(len(weights)) if bias is None else exact(bias)
        can_absorb = all(_takes_a_product(term, len(weights)) for term in rows.terms)
        if rows.layer is not None or rows.operations or not can_absorb:
            own = Term(Aggregator.OWN, weights, source_layer=self.stored(rows))
            return TracedRows(rows.node_type, bias, [own])
        terms = [term._replace(weights=weights @ term.weights) for term in rows.terms]
        return TracedRows(rows.node_type, weights @ rows.bias + bias, terms)

    def add(self, left: TracedRows, right: TracedRows) -> TracedRows:
        if (left.node_type, left.width) != (right.node_type, right.width):
            raise UnsupportedError("adds rows of different node types or widths")
        left, right = self._as_sum(left), self._as_sum(right)
        if left.has_attention and right.has_attention and left.heads != right.heads:
            self.stored(right)
            right = self._as_sum(right)
        terms = _merged(left.terms + right.terms)
        return TracedRows(
            left.node_type, left.bias + right.bias, terms, max(left.heads, right.heads)
        )

    def affine(self, rows: TracedRows, scale: Constant = 1.0, shift: Constant = 0.0) -> TracedRows:
        """Scales the weights if it can. Attention's weights also score, so they must not change."""
        scales = zeros(rows.width) + scale
        is_scaled = bool((scales != 1).any())
        # Features may lie far from zero, and folding their mean into a bias would lose digits.
        centres_features = rows.is_input and bool((zeros(rows.width) + shift).any())
        must_follow = rows.layer is None and (rows.operations or (rows.has_attention and is_scaled))
        if centres_features or must_follow:
            return self.apply(rows, RowOperation("affine", scale, shift))
        rows = self._as_sum(rows)
        terms = [term._replace(weights=scales[:, None] * term.weights) for term in rows.terms]
        return replace(rows, terms=terms, bias=scales * rows.bias + shift)

    def apply(self, rows: TracedRows, operation: RowOperation) -> TracedRows:
        rows = rows if rows.layer is None else self._as_sum(rows)
        return replace(rows, operations=(*rows.operations, operation))

    def concatenate(self, parts: list[TracedRows]) -> TracedRows:
        if len(parts) == 1:
            return parts[0]
        *firsts, total = accumulate((part.width for part in parts), initial=0)
        places = (Copy.into(total, n, part.width) for n, part in zip(firsts, parts, strict=True))
        return self.total([self.linear(*pair) for pair in zip(parts, places, strict=True)])

    def total(self, parts: list[TracedRows]) -> TracedRows:
        return self.add(self.total(parts[:-1]), parts[-1]) if parts[1:] else parts[0]

    def network_for(self, output: TracedRows, node_types: Collection[str]) -> Network:
        """Puts each table that the output needs in the latest layer that can hold it.

        A plain stack of convolutions then has one layer for each hop, as most backends need.
        """
        last = self.stored(self._as_sum(output) if output.is_input else output)
        depths = {last: 0}
        taken = set()
        for number, rows in reversed(list(enumerate(self._stored))):
            if number not in depths:
                continue
            while (depths[number], rows.node_type) in taken:
                depths[number] += 1
            taken.add((depths[number], rows.node_type))
            for read in {n for t in rows.terms for n in (t.source_layer, t.target_layer)}:
                if read is not None and read > FEATURES:
                    depths[read] = max(depths.get(read, 0), depths[number] + 1)
        count = max(depths.values()) + 1
        places = {number: count - 1 - depth for number, depth in depths.items()}
        layers: list[dict[str, Update]] = [{} for _ in range(count)]
        for number, place in places.items():
            layers[place][self._stored[number].node_type] = _update(self._stored[number], places)
        (final,) = layers[-1].values()
        classifier = layers.pop()[output.node_type] if count > 1 and not final.relations else None
        return Network(
            [_for_every_type(layer, node_types) for layer in layers], classifier, tuple(self.inputs)
        )

    def _as_sum(self, rows: TracedRows) -> TracedRows:
        """Returns equal rows to which more terms can be added."""
        is_sum = rows.layer is None and not rows.operations
        return rows if is_sum else self.linear(rows, Copy.whole(rows.width))


def mean_of_parts(width: int, count: int) -> Tensor:
    """Returns weights that average this many parts of a row, each of this width."""
    return Copy.whole(width).matrix().repeat(1, count) / count


def _takes_a_product(term: Term, outputs: int) -> bool:
    """Says whether a linear layer that follows is best multiplied into the term's weights."""
    if term.relation:
        # Rows that are merely summed, as in `GINConv`, gain if they are inputs, whose copy may cost
        # a product, or if the layer narrows them, since narrow rows can then be summed instead.
        is_input = term.source_layer is not None and term.source_layer <= FEATURES
        return copied_scale(term) is not None and (is_input or 2 * outputs <= len(term.weights))
    return term.aggregator == Aggregator.OWN or term.weights.shape[1] <= _MAX_FOLDED_CATEGORIES


def _merged(terms: list[Term]) -> list[Term]:
    """Adds the weights of terms that read the same rows, as the roots under `to_hetero` do."""
    merged: dict[object, Term] = {}
    for place, term in enumerate(terms):
        reads = (
            term.aggregator,
            term.relation,
            term.self_loops,
            term.source_layer,
            term.column,
            term.edges,
        )
        key = place if term.reads_targets else (*reads, term.weights.shape)
        if key not in merged:
            merged[key] = term
        elif (weights := _sum_of(merged[key].weights, term.weights)) is not None:
            merged[key] = term._replace(weights=weights)
        else:
            merged[place] = term
    return list(merged.values())


def _sum_of(first: Weights, second: Weights) -> Weights | None:
    """Two copies that would make a matrix are better kept apart."""
    if isinstance(first, Copy) and isinstance(second, Copy):
        return first.joined_with(second)
    return as_matrix(first) + as_matrix(second)


def _update(rows: TracedRows, places: dict[int, int]) -> Update:
    """`places` gives the layer of the network that each stored table goes to."""
    assert rows.layer is not None
    below = places[rows.layer] - 1

    def moved(layer: int | None) -> int | None:
        place = None if layer is None else places.get(layer, layer)
        return None if place == below else place

    terms = [
        term._replace(source_layer=moved(term.source_layer), target_layer=moved(term.target_layer))
        for term in rows.terms
    ]
    match rows.operations:
        case (*earlier, RowOperation("leaky_relu", float(slope), _)):
            return Update(terms, rows.bias, slope, rows.heads, tuple(earlier))
    return Update(terms, rows.bias, NO_ACTIVATION, rows.heads, rows.operations)


def _for_every_type(layer: dict[str, Update], node_types: Collection[str]) -> dict[str, Update]:
    some = next(iter(layer.values()))
    unread = some._replace(terms=[], bias=zeros(len(some.bias)), operations=())
    return {node_type: layer.get(node_type, unread) for node_type in node_types}
