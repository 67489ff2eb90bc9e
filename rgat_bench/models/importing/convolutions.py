"""Describes each of the PyG convolutions that a network can hold."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import GATConv, GCNConv, GraphConv, SAGEConv
from torch_geometric.nn.aggr import MeanAggregation, SumAggregation

from rgat_bench.graph.topology import Relation
from rgat_bench.models.importing.algebra import Algebra, Rows, UnsupportedError, exact, zeros
from rgat_bench.network.description import RELU, Aggregator, Attention, Term
from rgat_bench.network.rowwise import RowOperation

_AGGREGATORS = {SumAggregation: Aggregator.SUM, MeanAggregation: Aggregator.MEAN}
_NORMALIZE_EPSILON = 1e-12


class Ends(NamedTuple):
    """The arguments of one call of a convolution."""

    source: Rows
    target: Rows
    relation: Relation


def _sage(algebra: Algebra, conv: Any, ends: Ends) -> Rows:
    if conv.project:
        projected = algebra.linear(ends.source, conv.lin.weight, conv.lin.bias)
        ends = ends._replace(source=algebra.apply(projected, RowOperation("leaky_relu", RELU)))
    out = _messages(algebra, ends, _aggregator(conv), conv.lin_l.weight, conv.lin_l.bias)
    if conv.root_weight:
        out = algebra.add(out, _root(algebra, ends, conv.lin_r))
    unit_length = RowOperation("unit_length", _NORMALIZE_EPSILON)
    return algebra.apply(out, unit_length) if conv.normalize else out


def _graph_conv(algebra: Algebra, conv: Any, ends: Ends) -> Rows:
    out = _messages(algebra, ends, _aggregator(conv), conv.lin_rel.weight, conv.lin_rel.bias)
    return algebra.add(out, _root(algebra, ends, conv.lin_root))


def _gcn(algebra: Algebra, conv: Any, ends: Ends) -> Rows:
    if not conv.normalize:
        return _messages(algebra, ends, _aggregator(conv), conv.lin.weight, conv.bias)
    _require_sum(conv)
    weights, loops = conv.lin.weight, conv.add_self_loops
    return _messages(algebra, ends, Aggregator.NORMALISED, weights, conv.bias, loops)


def _gat(algebra: Algebra, conv: Any, ends: Ends) -> Rows:
    _require_sum(conv)
    shared = getattr(conv, "lin", None)
    weights = exact((shared or conv.lin_src).weight)
    target_weights = None if shared else exact(conv.lin_dst.weight)
    vectors = exact(conv.att_src[0]), exact(conv.att_dst[0])
    attention = Attention(*vectors, float(conv.negative_slope), target_weights)
    layers = algebra.stored(ends.source), algebra.stored(ends.target)
    loops = _loops(ends, conv.add_self_loops)
    term = Term(Aggregator.ATTENTION, weights, ends.relation, attention, loops, *layers)
    out = Rows(ends.relation.target, zeros(len(weights)), [term], conv.heads)
    if not conv.concat and conv.heads > 1:
        mean_of_heads = torch.eye(conv.out_channels).double().repeat(1, conv.heads) / conv.heads
        out = algebra.linear(out, mean_of_heads)
    if residual := getattr(conv, "res", None):
        out = algebra.add(out, _root(algebra, ends, residual))
    return out if conv.bias is None else algebra.affine(out, shift=exact(conv.bias))


CONVOLUTIONS: dict[type, Callable[[Algebra, Any, Ends], Rows]] = {
    SAGEConv: _sage,
    GraphConv: _graph_conv,
    GCNConv: _gcn,
    GATConv: _gat,
}
"""Only these very classes are recognised, since a subclass may compute anything."""


def _messages(
    algebra: Algebra,
    ends: Ends,
    aggregator: Aggregator,
    weights: Tensor,
    bias: Tensor | None,
    self_loops: bool = False,
) -> Rows:
    loops, layer = _loops(ends, self_loops), algebra.stored(ends.source)
    term = Term(aggregator, exact(weights), ends.relation, self_loops=loops, source_layer=layer)
    shift = zeros(len(weights)) if bias is None else exact(bias)
    return Rows(ends.relation.target, shift, [term])


def _root(algebra: Algebra, ends: Ends, linear: Any) -> Rows:
    return algebra.linear(ends.target, linear.weight, linear.bias)


def _loops(ends: Ends, wanted: bool) -> bool:
    if wanted and ends.relation.source != ends.relation.target:
        raise UnsupportedError("adds self-loops between two node types")
    return bool(wanted)


def _aggregator(conv: Any) -> Aggregator:
    if type(conv.aggr_module) not in _AGGREGATORS:
        raise UnsupportedError(f"aggregates by {conv.aggr}, not by sum or mean")
    return _AGGREGATORS[type(conv.aggr_module)]


def _require_sum(conv: Any) -> None:
    if type(conv.aggr_module) is not SumAggregation:
        raise UnsupportedError(f"aggregates by {conv.aggr}, not by sum")
