"""Pads a network's weights to the kernels' shapes, and puts them on the GPU update by update."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad
from triton import cdiv, next_power_of_2

from rgat_bench.backends.widths import widened
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.topology import Relation
from rgat_bench.network.description import Aggregator, Network, Term, Update

MIN_TILE = 16
_PLAIN_HEAD_WIDTH = 128


class Formats(NamedTuple):
    """Nearly all of the arithmetic is in the first layer, so only that is ever in 8 bits."""

    first_layer: torch.dtype
    values: torch.dtype
    """The format of the other products, and of every row that a layer writes."""

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Formats":
        return cls(dtype, torch.bfloat16 if dtype.itemsize == 1 else dtype)


class Layout(NamedTuple):
    """A row is padded with zeros to equal heads. Without attention, a head is just a tile."""

    heads: int
    head_width: int
    columns: Tensor
    """Says where in the padded row each real value lies."""

    @classmethod
    def of(cls, update: Update) -> "Layout":
        width = len(update.bias) // update.heads
        padded = max(MIN_TILE, next_power_of_2(width))
        if update.heads == 1 and not any(term.attention for term in update.terms):
            padded = min(padded, _PLAIN_HEAD_WIDTH)
            return cls(cdiv(width, padded), padded, torch.arange(width))
        columns = torch.arange(update.heads * padded).view(update.heads, -1)[:, :width]
        return cls(update.heads, padded, columns.flatten())

    @property
    def width(self) -> int:
        return self.heads * self.head_width

    def padded(self, values: Tensor) -> Tensor:
        """Pads the last dimension."""
        zeros = values.new_zeros(*values.shape[:-1], self.width)
        return zeros.index_copy_(-1, self.columns, values)


class Weights(NamedTuple):
    values: Tensor  # [heads, head width, inputs]
    scales: Tensor | None = None
    """8-bit weights have a scale for each output."""

    @classmethod
    def of(cls, matrix: Tensor, heads: int, dtype: torch.dtype, device: str) -> "Weights":
        table = FeatureTable.empty(len(matrix), matrix.shape[1], dtype)
        table.write(0, matrix)
        placed = table.to(device)
        return cls(placed.rows.unflatten(0, (heads, -1)), placed.scales)

    @property
    def outputs(self) -> int:
        return self.values.shape[0] * self.values.shape[1]


class PackedTerm(NamedTuple):
    aggregator: Aggregator
    relation: Relation
    weights: Weights
    attention: Tensor | None = None
    """Scores a projected row."""
    vectors: Tensor | None = None
    """Score a raw row, for each head."""
    scorer: Weights | None = None
    """Holds `vectors` as weights for the tensor cores."""

    @property
    def summed_heads(self) -> int:
        """Aggregating first gives each target this many sums."""
        return 1 if self.vectors is None else len(self.vectors)


class PackedUpdate(NamedTuple):
    """Describes one layer's work for one node type."""

    hops: int
    target: str
    layout: Layout
    projected_first: list[PackedTerm]
    aggregated_first: list[PackedTerm]
    own: list[Weights]
    """These multiply the target's own row."""
    target_scorer: Weights | None
    """Scores a target for every head of every relation above, in that order."""
    bias: Tensor
    attention_slope: float
    activation_slope: float

    @property
    def weight_bytes(self) -> int:
        terms = self.projected_first + self.aggregated_first
        return sum(each.values.nbytes for each in [*self.own, *(term.weights for term in terms)])

    @property
    def score_columns(self) -> int:
        return self.target_scorer.outputs if self.target_scorer else 1


class PaddedNetwork:
    def __init__(self, network: Network, feature_width: int, formats: Formats) -> None:
        self._network = network
        self.formats = formats
        self._layouts = [
            {name: Layout.of(u) for name, u in each.items()} for each in network.layers
        ]
        self._feature_width = feature_width

    def updates(
        self,
        is_reached: Callable[[str | Relation, int], bool],
        projects_first: Callable[[int, PackedTerm], bool],
        device: str,
    ) -> Iterator[PackedUpdate]:
        """Both functions are given the layer's hops. What no batch can reach is left out."""
        for number, (hops, layer) in enumerate(self._network.with_hops()):
            for name, update in layer.items():
                if is_reached(name, hops):
                    live = [t for t in update.terms if is_reached(t.relation or name, hops)]
                    update = update._replace(terms=live)
                    yield self._update(number, hops, name, update, projects_first, device)

    def classifier(self, seed_type: str, device: str) -> Callable[[Tensor], Tensor]:
        """Returns a function that makes new logits from the last layer's rows."""
        layout = self._layouts[-1][seed_type]
        update = self._network.classifier
        if not update:
            columns = layout.columns.to(device)
            return lambda rows: rows.index_select(1, columns)
        padding = -len(update.bias) % MIN_TILE  # cuBLAS is slow on odd sizes
        weights = pad(layout.padded(update.terms[0].weights), (0, 0, 0, padding))
        weights = weights.to(device, self.formats.values)
        bias = pad(update.bias, (0, padding)).to(weights)
        return lambda rows: linear(rows, weights, bias)[:, : len(update.bias)]

    def _update(
        self,
        number: int,
        hops: int,
        target: str,
        update: Update,
        projects_first: Callable[[int, PackedTerm], bool],
        device: str,
    ) -> PackedUpdate:
        layout = self._layouts[number][target]
        dtype = self.formats.values if number else self.formats.first_layer

        def padded(values: Tensor, node_type: str) -> Tensor:
            if number:
                return self._layouts[number - 1][node_type].padded(values)
            return widened(values, self._feature_width).contiguous()

        def weights(term: Term, source: str) -> Weights:
            matrix = layout.padded(padded(term.weights, source).T).T
            return Weights.of(matrix, layout.heads, dtype, device)

        def scorer(vectors: Tensor, multiple: int) -> Weights:
            vectors = pad(vectors, (0, 0, 0, -len(vectors) % multiple))
            return Weights.of(vectors, 1, self.formats.values, device)

        projected: list[PackedTerm] = []
        aggregated: list[PackedTerm] = []
        target_vectors = {}
        slope = 1.0
        for term in update.terms:
            if not (relation := term.relation):
                continue
            packed = PackedTerm(term.aggregator, relation, weights(term, relation.source))
            if term.attention:
                for_source, for_target = term.score_vectors()
                vectors = padded(for_source, relation.source)
                slope = float(term.attention.slope)
                target_vectors[relation] = padded(for_target, target)
                packed = packed._replace(
                    attention=layout.padded(term.attention.source.flatten()).to(device),
                    vectors=vectors.to(device),
                    scorer=scorer(vectors, MIN_TILE),
                )
            (projected if projects_first(hops, packed) else aggregated).append(packed)
        target_scorer = None
        if target_vectors:
            unused = torch.zeros_like(next(iter(target_vectors.values())))
            ordered = [target_vectors.get(term.relation, unused) for term in projected + aggregated]
            target_scorer = scorer(torch.cat(ordered), 2 * MIN_TILE)
        own = [weights(term, target) for term in update.terms if not term.relation]
        bias = layout.padded(update.bias).view(layout.heads, -1).to(device)
        return PackedUpdate(
            hops, target, layout, projected, aggregated, own, target_scorer,
            bias, slope, float(update.slope),
        )  # fmt: skip
