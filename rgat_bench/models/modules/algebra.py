"""Builds stages from the sums, products and activations that a module applies to its rows.

A result stays a sum of terms for as long as it can, so that one stage computes all of it. It is
stored as a table only when something must read it.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from rgat_bench.models.layers import Aggregator, Term
from rgat_bench.models.rowwise import Constant, RowOperation
from rgat_bench.models.stages import Reading, Stage, Table

# A stage copies rows by multiplying them with an identity matrix, which is slow if they are wide.
_MAX_COPIED_FEATURES, _MAX_WIDTH = 1024, 4096


class UnsupportedError(Exception):
    """The module does something that stages cannot describe. The message says what."""


@dataclass(eq=False)
class Rows:
    """Stands for a tensor that has one row for each node of a type. Its constants are float64."""

    node_type: str
    bias: Tensor
    readings: list[Reading] = field(default_factory=list)
    heads: int = 1
    operations: tuple[RowOperation, ...] = ()
    table: Table | None = None
    """Is set once the rows are stored."""

    @property
    def width(self) -> int:
        return len(self.bias)

    @property
    def has_attention(self) -> bool:
        return any(reading.term.attention for reading in self.readings)


def exact(values: Tensor) -> Tensor:
    return values.detach().double()


def zeros(width: int) -> Tensor:
    return torch.zeros(width, dtype=torch.float64)


class Algebra:
    def __init__(self) -> None:
        self._stages: list[Stage] = []

    def stored(self, rows: Rows) -> Table:
        if rows.table is None:
            rows.table = len(self._stages)
            self._stages.append(
                Stage(rows.node_type, 0, rows.readings, rows.bias, rows.heads, rows.operations)
            )
        return rows.table

    def linear(self, rows: Rows, weights: Tensor, bias: Tensor | None = None) -> Rows:
        """Multiplies the matrices of linear layers that follow one another."""
        weights, bias = exact(weights), zeros(len(weights)) if bias is None else exact(bias)
        if rows.table is not None or rows.operations or any(r.term.relation for r in rows.readings):
            table = self.stored(rows)
            own = Reading(Term(Aggregator.OWN, weights), table, table)
            return Rows(rows.node_type, bias, [own])
        readings = [_with_weights(r, weights @ r.term.weights) for r in rows.readings]
        return Rows(rows.node_type, weights @ rows.bias + bias, readings)

    def add(self, left: Rows, right: Rows) -> Rows:
        if (left.node_type, left.width) != (right.node_type, right.width):
            raise UnsupportedError("adds rows of different node types or widths")
        left, right = self._as_sum(left), self._as_sum(right)
        if left.has_attention and right.has_attention and left.heads != right.heads:
            self.stored(right)
            right = self._as_sum(right)
        readings = _merged(left.readings + right.readings)
        return Rows(left.node_type, left.bias + right.bias, readings, max(left.heads, right.heads))

    def affine(self, rows: Rows, scale: Constant = 1.0, shift: Constant = 0.0) -> Rows:
        """Scales the weights if it can. Attention's weights also score, so they must not change."""
        scales = zeros(rows.width) + scale
        is_scaled = bool((scales != 1).any())
        # Features may lie far from zero, and folding their mean into a bias would lose digits.
        centres_features = isinstance(rows.table, str) and bool((zeros(rows.width) + shift).any())
        must_follow = rows.table is None and (rows.operations or (rows.has_attention and is_scaled))
        if centres_features or must_follow:
            return self.apply(rows, RowOperation("affine", scale, shift))
        rows = self._as_sum(rows)
        readings = [_with_weights(r, scales[:, None] * r.term.weights) for r in rows.readings]
        return replace(rows, readings=readings, bias=scales * rows.bias + shift)

    def apply(self, rows: Rows, operation: RowOperation) -> Rows:
        rows = rows if rows.table is None else self._as_sum(rows)
        return replace(rows, operations=(*rows.operations, operation))

    def concatenate(self, parts: list[Rows]) -> Rows:
        places = _identity(sum(part.width for part in parts)).split([p.width for p in parts], 1)
        return self.total([self.linear(*pair) for pair in zip(parts, places, strict=True)])

    def total(self, parts: list[Rows]) -> Rows:
        return self.add(self.total(parts[:-1]), parts[-1]) if parts[1:] else parts[0]

    def stages_for(self, output: Rows) -> list[Stage]:
        """Returns the stages that the output needs, each with the hops that its readers need."""
        hops = {self.stored(self._as_sum(output) if isinstance(output.table, str) else output): 0}
        for number in reversed(range(len(self._stages))):
            for term, source, target, _ in self._stages[number].readings if number in hops else ():
                hops[target] = max(hops.get(target, 0), hops[number])
                hops[source] = max(hops.get(source, 0), hops[number] + bool(term.relation))
        needed = [number for number in range(len(self._stages)) if number in hops]
        renumbered: dict[Table, Table] = {number: place for place, number in enumerate(needed)}

        def moved(reading: Reading) -> Reading:
            source, target = (renumbered.get(table, table) for table in reading[1:3])
            return reading._replace(source=source, target=target)

        stages = ((hops[number], self._stages[number]) for number in needed)
        return [s._replace(hops=h, readings=list(map(moved, s.readings))) for h, s in stages]

    def _as_sum(self, rows: Rows) -> Rows:
        """Returns equal rows to which more terms can be added."""
        is_sum = rows.table is None and not rows.operations
        if isinstance(rows.table, str) and rows.width > _MAX_COPIED_FEATURES:
            raise UnsupportedError(
                f"changes more than {_MAX_COPIED_FEATURES:,} features before a linear layer"
            )
        return rows if is_sum else self.linear(rows, _identity(rows.width))


def _identity(width: int) -> Tensor:
    if width > _MAX_WIDTH:
        raise UnsupportedError(f"passes on rows that are wider than {_MAX_WIDTH:,}")
    return torch.eye(width, dtype=torch.float64)


def _with_weights(reading: Reading, weights: Tensor) -> Reading:
    return reading._replace(term=reading.term._replace(weights=weights))


def _merged(readings: list[Reading]) -> list[Reading]:
    """Adds the weights of terms that read the same rows, as the roots under `to_hetero` do."""
    merged: dict[object, Reading] = {}
    for place, reading in enumerate(readings):
        term = reading.term
        key = place if term.attention else (term.aggregator, term.relation, *reading[1:])
        if key in merged:
            reading = _with_weights(reading, merged[key].term.weights + term.weights)
        merged[key] = reading
    return list(merged.values())
