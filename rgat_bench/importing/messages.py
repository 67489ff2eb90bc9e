"""Reads a convolution's arguments, and makes the terms that pass its messages."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn.aggr import MaxAggregation, MeanAggregation, SumAggregation

from rgat_bench.graph.source import MatrixForm
from rgat_bench.graph.topology import Relation
from rgat_bench.importing.algebra import (
    Algebra,
    TracedRows,
    UnsupportedError,
    exact,
    zeros,
)
from rgat_bench.network.copies import Copy, Weights
from rgat_bench.network.description import (
    FEATURES,
    Aggregator,
    Column,
    EdgeFeatures,
    EdgeRules,
    Term,
)

_AGGREGATORS = {
    SumAggregation: Aggregator.SUM,
    MeanAggregation: Aggregator.MEAN,
    MaxAggregation: Aggregator.MAX,
}


class Edges(NamedTuple):
    """Stands for a relation's edge index or, if it has a form, for its sparse matrix."""

    relation: Relation
    form: MatrixForm | None = None
    values: TracedRows | None = None

    @property
    def is_torchs(self) -> bool:
        return self.form not in (None, "SparseTensor")


class Messages(NamedTuple):
    """Describes how one call of a convolution sends rows along its edges."""

    algebra: Algebra
    source: TracedRows
    target: TracedRows
    edges: Edges
    aggregator: Aggregator
    self_loops: bool = False
    rules: EdgeRules = EdgeRules()

    @classmethod
    def of(cls, algebra: Algebra, conv: Any, x: Any, edges: Any) -> "Messages":
        if conv.flow != "source_to_target" or not isinstance(edges, Edges):
            raise UnsupportedError("does not follow the graph's own edges")
        source, target = x if type(x) in (tuple, list) else (x, x)
        types = [rows.node_type for rows in (source, target) if isinstance(rows, TracedRows)]
        if types != [edges.relation.source, edges.relation.target]:
            raise UnsupportedError("is not given the rows of both ends of its edges")
        if type(conv.aggr_module) not in _AGGREGATORS:
            raise UnsupportedError(f"aggregates by {conv.aggr}, not by sum, mean or max")
        return cls(algebra, source, target, edges, _AGGREGATORS[type(conv.aggr_module)])

    def weighted(self, edge_weight: Any) -> "Messages":
        """A matrix's values take the place of the argument."""
        given = self.edges.values if self.edges.form else edge_weight
        if given is None:
            return self
        if self.aggregator == Aggregator.MAX:
            raise UnsupportedError("takes the largest of weighted messages")
        return self._replace(rules=self.rules._replace(weights=self.column(given)))

    def as_in_sage(self) -> "Messages":
        """Such a layer drops the values of a `SparseTensor`, and uses those of torch's matrices."""
        return self.weighted(None) if self.edges.is_torchs else self

    def with_loops(self, wanted: bool, **rules: Any) -> "Messages":
        if wanted and self.edges.relation.source != self.edges.relation.target:
            raise UnsupportedError("adds self-loops between two node types")
        return (
            self._replace(self_loops=True, rules=self.rules._replace(**rules)) if wanted else self
        )

    def normalised(
        self, edge_weight: Any, self_loops: bool, loop_weight: float = 1.0
    ) -> "Messages":
        """Follows PyG's `gcn_norm`, which treats stored self-loops differently in each form."""
        messages = self.summed().weighted(edge_weight)._replace(aggregator=Aggregator.NORMALISED)
        if self.edges.form:
            stored = "kept" if self.edges.is_torchs else "dropped"
        elif messages.rules.weights:
            stored = "last"
        else:
            stored, loop_weight = "dropped", 1.0
        return messages.with_loops(self_loops, loop_weight=loop_weight, stored_loops=stored)

    def summed(self) -> "Messages":
        if self.aggregator != Aggregator.SUM:
            raise UnsupportedError(f"aggregates by {self.aggregator.name.lower()}, not by sum")
        return self

    def with_features(
        self, edge_attr: Any, weights: Tensor, loop: Any = 0.0, joins_messages: bool = False
    ) -> "Messages":
        """`loop` is PyG's `fill_value`."""
        loop = {None: 1.0, "add": "sum"}.get(loop, loop)
        if not (isinstance(loop, int | float) or loop in ("mean", "sum")):
            raise UnsupportedError(f"gives its self-loops the features {loop}")
        name, width, columns = self._columns(edge_attr)
        spread = (
            zeros(len(weights) * width)
            .view(-1, width)
            .index_add(1, torch.tensor(columns), exact(weights))
        )
        features = EdgeFeatures(name, spread, loop, joins_messages)
        return self._replace(rules=self.rules._replace(features=features))

    def by_type(
        self, edge_type: Any, conv: Any, bases: tuple[Tensor, Tensor] | None
    ) -> Iterator[tuple["Messages", Tensor]]:
        """Yields each type's messages and weights. `bases` has the coefficients, and the bases."""
        weights = torch.einsum("rb,bio->rio", *map(exact, bases)) if bases else exact(conv.weight)
        for number, own in enumerate(weights):
            rules = self.rules._replace(types=self.column(edge_type), wanted_type=number)
            yield self._replace(rules=rules), (torch.block_diag(*own) if conv.num_blocks else own).T

    def column(self, given: Any) -> Column:
        name, _, columns = self._columns(given)
        if len(columns) != 1:
            raise UnsupportedError("is given several weights or types for each edge")
        return Column(name, columns[0])

    def term(self, weights: Weights, source: TracedRows | None = None, **more: Any) -> Term:
        layer = self.algebra.stored(source or self.source)
        return Term(
            self.aggregator,
            exact(weights),
            self.edges.relation,
            self_loops=self.self_loops,
            source_layer=layer,
            edges=self.rules,
            **more,
        )

    def sent(
        self,
        weights: Weights | None = None,
        bias: Tensor | None = None,
        source: TracedRows | None = None,
    ) -> TracedRows:
        """Aggregates the source's rows, or others of its type, and then applies a linear layer."""
        weights = Copy.whole((source or self.source).width) if weights is None else weights
        shift = zeros(len(weights)) if bias is None else exact(bias)
        return TracedRows(self.edges.relation.target, shift, [self.term(weights, source)])

    def root(self, linear: Any) -> TracedRows:
        return self.algebra.linear(self.target, linear.weight, linear.bias)

    def _columns(self, given: Any) -> tuple[str, int, list[int]]:
        """Returns the attribute's name and its width, and the columns that were given."""
        if not (isinstance(given, TracedRows) and given.node_type == str(self.edges.relation)):
            raise UnsupportedError("is given data that its edges do not have in the graph")
        layer, columns = self.algebra.columns_in(given)
        width = given.width if given.is_input else given.terms[0].weights.shape[1]
        return self.algebra.inputs[FEATURES - 1 - layer], width, columns


def with_bias(algebra: Algebra, rows: TracedRows, bias: Tensor | None) -> TracedRows:
    return rows if bias is None else algebra.affine(rows, shift=exact(bias))
