"""Describes a model's layers as data. Every backend is built from this description."""

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rgat_bench.errors import InputError
from rgat_bench.graph.topology import Relation, Schema

NO_ACTIVATION, RELU = 1.0, 0.0
"""The slopes that make a leaky ReLU the identity, and a plain ReLU."""


class Aggregator(IntEnum):
    """How a target combines the rows of its sampled neighbours. With no neighbour it gets zeros."""

    OWN = 0
    """Takes the node's own row, as GraphSAGE's root weight and a linear layer do."""
    SUM = 1
    MEAN = 2
    ATTENTION = 3
    NORMALISED = 4
    """Weighs an edge by 1 / sqrt(d_u d_v), with the whole graph's degrees, as GCN does.

    A target that drew k of its d edges scales them by d / k, so its sum is unbiased.
    """


class Attention(NamedTuple):
    """An edge scores `leaky_relu(source . z_u + target . z_v, slope)` for each head."""

    source: Tensor  # [heads, head width]
    target: Tensor
    slope: float
    target_weights: Tensor | None = None
    """Projects the target to z_v if its width differs from the source's. None shares weights."""


class Term(NamedTuple):
    """Aggregates rows over `relation`, and projects them with `weights` [outputs, inputs]."""

    aggregator: Aggregator
    weights: Tensor
    relation: Relation | None = None
    attention: Attention | None = None

    @property
    def target_weights(self) -> Tensor:
        own = self.attention.target_weights if self.attention else None
        return self.weights if own is None else own

    def score_vectors(self) -> tuple[Tensor, Tensor]:
        """Returns vectors [heads, inputs] that score a source and a target without projecting."""
        assert self.attention
        heads = len(self.attention.source)

        def folded(vectors: Tensor, weights: Tensor) -> Tensor:
            return torch.einsum("hd,hdi->hi", vectors, weights.unflatten(0, (heads, -1)))

        source, target = self.attention[:2]
        return folded(source, self.weights), folded(target, self.target_weights)


class Update(NamedTuple):
    """One node type's output in one layer: `leaky_relu(sum of the terms + bias, slope)`."""

    terms: list[Term]
    bias: Tensor
    slope: float = NO_ACTIVATION
    heads: int = 1
    """The outputs fall into this many equal parts, each with its own attention weights."""


class Network(NamedTuple):
    layers: list[dict[str, Update]]
    """One layer for each hop of the sampler, with an update for every node type."""
    classifier: Update | None = None
    """Turns the seeds' last rows into logits. Without one, those rows are the logits."""

    def with_hops(self) -> Iterator[tuple[int, dict[str, Update]]]:
        """Yields (hops, layer) pairs. A layer computes the nodes within `hops` hops of a seed."""
        return zip(reversed(range(len(self.layers))), self.layers, strict=True)

    def aggregators(self) -> set[Aggregator]:
        updates = (update for layer in self.layers for update in layer.values())
        return {term.aggregator for update in updates for term in update.terms}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Network":
        return map_tensors(self, change)

    def check(self, schema: Schema, hops: int, classes: int) -> None:
        """Refuses a description whose sizes do not fit, since kernels rely on them unchecked."""
        if len(self.layers) != hops:
            raise InputError(f"the model describes {len(self.layers)} layers for {hops} hops")
        widths = schema.widths
        for number, layer in enumerate(self.layers):
            if layer.keys() != widths.keys():
                odd = ", ".join(sorted(map(str, layer.keys() ^ widths.keys())))
                raise InputError(
                    f"layer {number} of the model and the graph differ in the node types {odd}"
                )
            for node_type, update in layer.items():
                if fault := _fault(update, node_type, widths, schema.relations):
                    raise InputError(f"layer {number} of the model, for {node_type}: {fault}")
            widths = {node_type: len(update.bias) for node_type, update in layer.items()}
        if self.classifier and (fault := _fault(self.classifier, schema.seed_type, widths, ())):
            raise InputError(f"the model's classifier: {fault}")
        outputs = len(self.classifier.bias) if self.classifier else widths[schema.seed_type]
        if outputs != classes:
            raise InputError(f"the model has {outputs:,} outputs for {classes:,} classes")


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Applies `change` to every tensor in a description."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {name: map_tensors(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([map_tensors(item, change) for item in value])
    return value


def relation_terms(layer: dict[str, Update]) -> dict[Relation, Term]:
    return {t.relation: t for update in layer.values() for t in update.terms if t.relation}


def _fault(
    update: Update, node_type: str, widths: dict[str, int], relations: tuple[Relation, ...]
) -> str | None:
    unused = {relation for relation in relations if relation.target == node_type}
    if not (isinstance(update.bias, Tensor) and update.bias.ndim == 1):
        return "the bias must be a tensor with one value for each output"
    if update.heads < 1 or len(update.bias) % update.heads:
        return f"{len(update.bias)} outputs do not divide into {update.heads} heads"
    for term in update.terms:
        aggregator, _, relation, attention = term
        if not (isinstance(aggregator, Aggregator) and isinstance(relation, Relation | None)):
            return "a term takes an `Aggregator`, weights, and one of `schema.relations`"
        if (aggregator == Aggregator.OWN) != (relation is None):
            return "every aggregator but OWN needs a relation, and OWN takes none"
        if relation and relation not in unused:
            return f"{tuple(relation)} is used twice, or is not a relation into this type"
        if relation and aggregator == Aggregator.NORMALISED and relation.source != node_type:
            return "NORMALISED needs a relation within one node type"
        if (aggregator == Aggregator.ATTENTION) != bool(attention):
            return "ATTENTION needs attention vectors, and no other aggregator takes them"
        unused -= {relation}
        for name, tensor, shape in _expected_shapes(term, update, node_type, widths):
            if (found := list(getattr(tensor, "shape", ()))) != shape:
                where = tuple(relation) if relation else "the node's own row"
                return f"for {where}, {name} has the shape {found}, not {shape}"
    return None


def _expected_shapes(
    term: Term, update: Update, node_type: str, widths: dict[str, int]
) -> Iterator[tuple[str, Tensor, list[int]]]:
    outputs, source = len(update.bias), term.relation.source if term.relation else node_type
    yield "`weights`", term.weights, [outputs, widths[source]]
    if attention := term.attention:
        by_head = [update.heads, outputs // update.heads]
        for vectors in (attention.source, attention.target):
            yield f"an attention vector of an update with heads={update.heads}", vectors, by_head
        name = "`target_weights` (by default `weights`)"
        yield name, term.target_weights, [outputs, widths[node_type]]
