"""Describes a model's layers as data. Every backend is built from this description."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rgat_bench.graph.topology import Attribute, Relation
from rgat_bench.network.copies import Copy, as_matrix
from rgat_bench.network.rowwise import ROW_OPERATIONS, RowOperation

NO_ACTIVATION, RELU = 1.0, 0.0
"""The slopes that make a leaky ReLU the identity, and a plain ReLU."""
FEATURES = -1
"""The number of the layer below the first."""
BASIC_OPERATIONS = frozenset({"own", "sum", "mean", "attention", "normalised"})
"""A backend reads only these, unless it declares others."""
WIRINGS = frozenset({"self_loops", "skip_connections", "repeated_relations", "uneven_layers"})
"""These operations change which rows and edges a term reads."""
DATA_OPERATIONS = frozenset(
    {"edge_weights", "edge_types", "edge_features", "loop_rules", "node_attributes"}
)
"""These operations read the graph's attributes, or treat its own self-loops in another way."""


class Aggregator(IntEnum):
    """How a target combines the rows of its sampled neighbours. With no neighbour it gets zeros."""

    OWN = 0
    """Takes the node's own row, as GraphSAGE's root weight and a linear layer do."""
    SUM = 1
    MEAN = 2
    ATTENTION = 3
    NORMALISED = 4
    """Weighs an edge by 1 / sqrt(d_u d_v), with the whole graph's degrees, as GCN does.

    A target that drew k of its d edges scales them by d / k, so its sum is unbiased. With edge
    weights, a degree is their sum.
    """
    MAX = 5
    """Takes each column's largest value before the weights are applied."""
    MATCHING = 6
    """Is attention whose scores compare both ends' rows, as `Matching` says."""
    LOOKUP = 7
    """Takes the column of the weights whose number is in the term's `column` of the own row."""
    TIMES = 8
    """Multiplies the sum of the earlier terms by this one, which reads the own row."""
    AT_LEAST = 9
    """Raises the sum of the earlier terms to this one, which reads the own row."""

    @property
    def reads_edges(self) -> bool:
        return self not in (self.OWN, self.LOOKUP, self.TIMES, self.AT_LEAST)


IMPORTED_OPERATIONS = DATA_OPERATIONS | {"matching", "lookup", "times", "at_least"}
"""Only the description of a user's module may have these."""
ALL_OPERATIONS = frozenset(
    {*(each.name.lower() for each in Aggregator), *WIRINGS, *DATA_OPERATIONS, *ROW_OPERATIONS}
)


class Table(NamedTuple):
    """Names the rows of one node type that a layer writes, or that the features hold."""

    layer: int
    node_type: str


class Attention(NamedTuple):
    """An edge scores `leaky_relu(source . z_u + target . z_v, slope)` for each head."""

    source: Tensor  # [heads, head width]
    target: Tensor
    slope: float
    target_weights: Tensor | None = None
    """Projects the target to z_v if its width differs from the source's. None shares weights."""


class Matching(NamedTuple):
    """A source's key is its first columns, and a target's query is its row. Both have heads.

    An edge scores `query . key` or, with vectors, `vectors . leaky_relu(query + key, slope)`.
    """

    heads: int
    vectors: Tensor | None = None  # [heads, head width]
    slope: float = NO_ACTIVATION
    shares_softmax: bool = False
    """One softmax covers the edges of all of an update's terms that say so, as in `HGTConv`."""
    value_bias: Tensor | None = None
    """Is added to each message. Only `folding.py` sets it, and every head's key is then the
    source's whole row.
    """


class Column(NamedTuple):
    """Names one number for each edge, in an attribute of the relation."""

    attribute: str
    number: int = 0


class EdgeFeatures(NamedTuple):
    """Their product with `weights` is added to an edge's scores or, under matching, to its key."""

    attribute: str
    weights: Tensor
    loop: float | Literal["mean", "sum"] = 0.0
    """An added self-loop has this in each column, or this aggregate of its node's other edges."""
    joins_messages: bool = False
    """Says whether the product is added to the edge's message too."""


class EdgeRules(NamedTuple):
    """Says which of a relation's edges a term reads, and what it reads of them."""

    weights: Column | None = None
    """Each message is multiplied by this."""
    types: Column | None = None
    wanted_type: int = 0
    """Only the edges that have this in `types` count."""
    features: EdgeFeatures | None = None
    loop_weight: float = 1.0
    stored_loops: Literal["dropped", "last", "kept"] = "dropped"
    """Where self-loops are added, the graph's own are dropped, or kept beside them, or else the
    last of a node's own gives the added one its weight.
    """

    def operations(self) -> set[str]:
        applies = {
            "edge_weights": self.weights,
            "edge_types": self.types,
            "edge_features": self.features,
            "loop_rules": (self.loop_weight, self.stored_loops) != (1, "dropped"),
        }
        return {name for name, is_used in applies.items() if is_used}


class Term(NamedTuple):
    """Projects rows with `weights` [outputs, inputs], and aggregates them over `relation`."""

    aggregator: Aggregator
    weights: Any
    """Is a tensor or, for a backend that has declared that operation, perhaps a `Copy`."""
    relation: Relation | None = None
    attention: Attention | None = None
    self_loops: bool = False
    """Gives each target exactly one self-loop after sampling, as `GATConv` and `GCNConv` do."""
    source_layer: int | None = None
    """The rows come from this earlier layer, or from `FEATURES`. None means the layer below."""
    target_layer: int | None = None
    """Says the same of the targets' rows, which only attention reads."""
    edges: EdgeRules = EdgeRules()
    matching: Matching | None = None
    column: int = 0

    @property
    def reads_targets(self) -> bool:
        return bool(self.attention or self.matching)

    @property
    def has_folded_keys(self) -> bool:
        return self.matching is not None and self.matching.value_bias is not None

    def tables(self, output: Table) -> tuple[Table, Table]:
        """Returns the sources' table and the targets'. Without attention, the first is repeated."""

        def table(layer: int | None, node_type: str) -> Table:
            return Table(output.layer - 1 if layer is None else layer, node_type)

        source_type = self.relation.source if self.relation else output.node_type
        source = table(self.source_layer, source_type)
        return source, table(self.target_layer, output.node_type) if self.reads_targets else source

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
    """One node type's output in one layer: `leaky_relu(operations(terms + bias), slope)`."""

    terms: list[Term]
    bias: Tensor
    slope: float = NO_ACTIVATION
    heads: int = 1
    """The outputs fall into this many equal parts, each with its own attention weights."""
    operations: tuple[RowOperation, ...] = ()
    """These activations and norms are applied to each row in turn."""

    @property
    def relations(self) -> list[Relation]:
        return [term.relation for term in self.terms if term.relation]


class Network(NamedTuple):
    layers: list[dict[str, Update]]
    """Each layer has an update for every node type."""
    classifier: Update | None = None
    """Turns the seeds' last rows into logits. Without one, those rows are the logits."""
    inputs: tuple[str, ...] = ()
    """Terms read these attributes of the nodes as the layers below `FEATURES`, from the top."""

    def attribute_of(self, table: Table) -> Attribute:
        return Attribute(table.node_type, self.inputs[FEATURES - 1 - table.layer])

    def updates(self, seed_type: str) -> dict[Table, Update]:
        """Lists every update, in order, by the table that it writes."""
        layers = [*self.layers, {seed_type: self.classifier}] if self.classifier else self.layers
        return {
            Table(number, node_type): update
            for number, layer in enumerate(layers)
            for node_type, update in layer.items()
        }

    def logits(self, seed_type: str) -> Table:
        return Table(len(self.layers) if self.classifier else len(self.layers) - 1, seed_type)

    def operations(self, seed_type: str, hops: int) -> set[str]:
        """Names all that a backend must read to run this network on subgraphs of `hops` hops."""
        found = set() if len(self.layers) == hops else {"uneven_layers"}
        for output, update in self.updates(seed_type).items():
            found |= {operation.name for operation in update.operations}
            if len(set(update.relations)) < len(update.relations):
                found.add("repeated_relations")
            for term in update.terms:
                found.add(term.aggregator.name.lower())
                found |= term.edges.operations()
                if term.self_loops:
                    found.add("self_loops")
                if term.tables(output)[0].layer < FEATURES:
                    found.add("node_attributes")
                if any(table.layer != output.layer - 1 for table in term.tables(output)):
                    found.add("skip_connections")
        return found

    def with_hops(self) -> Iterator[tuple[int, dict[str, Update]]]:
        """Yields (hops, layer) pairs, for a network that has one layer for each hop."""
        return zip(reversed(range(len(self.layers))), self.layers, strict=True)

    def copies(self) -> list[Copy]:
        updates = self.updates(seed_type="").values()
        return [t.weights for each in updates for t in each.terms if isinstance(t.weights, Copy)]

    def with_matrices(self) -> "Network":
        """Puts a matrix in the place of each copy."""

        def converted(update: Update) -> Update:
            terms = [term._replace(weights=as_matrix(term.weights)) for term in update.terms]
            return update._replace(terms=terms)

        layers = [{name: converted(each) for name, each in layer.items()} for layer in self.layers]
        return self._replace(
            layers=layers, classifier=self.classifier and converted(self.classifier)
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> "Network":
        return map_tensors(self, change)


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Applies `change` to every tensor in a description."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Copy):
        return replace(value, scales=change(value.scales))
    if isinstance(value, dict):
        return {name: map_tensors(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([map_tensors(item, change) for item in value])
    return value


def copied_scale(term: Term) -> float | None:
    """Returns the factor, if the term's weights only multiply each column by the same one."""
    is_linear = not (term.reads_targets or term.aggregator == Aggregator.MAX)
    return term.weights.common_scale if is_linear and isinstance(term.weights, Copy) else None


def relation_terms(layer: dict[str, Update]) -> dict[Relation, Term]:
    return {t.relation: t for update in layer.values() for t in update.terms if t.relation}
