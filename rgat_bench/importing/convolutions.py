"""Describes each of the PyG layers that a network can hold.

A function takes the algebra, the layer, and then the arguments of the layer's own `forward`.
"""

from collections.abc import Callable
from typing import Any

from torch_geometric import nn as pyg

from rgat_bench.importing import attentions, propagations
from rgat_bench.importing.algebra import Algebra, TracedRows, exact, zeros
from rgat_bench.importing.messages import Messages, with_bias
from rgat_bench.network.copies import Copy
from rgat_bench.network.description import RELU, Aggregator
from rgat_bench.network.rowwise import RowOperation


def _sage(algebra: Algebra, conv: Any, x: Any, edge_index: Any) -> TracedRows:
    messages = Messages.of(algebra, conv, x, edge_index).as_in_sage()
    source = None
    if conv.project:
        projected = algebra.linear(messages.source, conv.lin.weight, conv.lin.bias)
        source = algebra.apply(projected, RowOperation("leaky_relu", RELU))
    out = messages.sent(conv.lin_l.weight, conv.lin_l.bias, source)
    if conv.root_weight:
        out = algebra.add(out, messages.root(conv.lin_r))
    return algebra.apply(out, attentions.UNIT_LENGTH) if conv.normalize else out


def _graph_conv(
    algebra: Algebra, conv: Any, x: Any, edge_index: Any, edge_weight: Any = None
) -> TracedRows:
    messages = Messages.of(algebra, conv, x, edge_index).weighted(edge_weight)
    return algebra.add(
        messages.sent(conv.lin_rel.weight, conv.lin_rel.bias), messages.root(conv.lin_root)
    )


def _gin(algebra: Algebra, conv: Any, x: Any, edge_index: Any) -> TracedRows:
    messages = Messages.of(algebra, conv, x, edge_index).as_in_sage()
    neighbours = messages.sent()
    own = algebra.linear(messages.target, (1 + exact(conv.eps)) * Copy.whole(messages.target.width))
    return algebra.through(conv.nn, algebra.add(neighbours, own))


def _simple(
    algebra: Algebra, conv: Any, x: Any, edge_index: Any, edge_weight: Any = None
) -> TracedRows:
    messages = Messages.of(algebra, conv, x, edge_index).weighted(edge_weight)
    stored = "dropped" if messages.edges.form == "SparseTensor" else "kept"
    out = messages.with_loops(conv.combine_root == "self_loop", stored_loops=stored).sent()
    if conv.combine_root == "cat":
        return algebra.concatenate([messages.target, out])
    return algebra.add(out, messages.target) if conv.combine_root == "sum" else out


def _rgcn(
    algebra: Algebra, conv: Any, x: Any, edge_index: Any, edge_type: Any = None
) -> TracedRows:
    messages = Messages.of(algebra, conv, x, edge_index)
    bases = (conv.comp, conv.weight) if conv.num_bases else None
    terms = [own.term(weights) for own, weights in messages.by_type(edge_type, conv, bases)]
    out = TracedRows(messages.target.node_type, zeros(conv.out_channels), terms)
    if conv.root is not None:
        out = algebra.add(out, algebra.linear(messages.target, conv.root.T))
    return with_bias(algebra, out, conv.bias)


def _mask_label(
    algebra: Algebra, layer: Any, x: TracedRows, y: TracedRows, mask: TracedRows
) -> TracedRows:
    (labels,) = algebra.look_up(y, layer.emb.weight)
    known = algebra.joined(Aggregator.TIMES, [labels, mask])
    return algebra.concatenate([x, known]) if layer.method == "concat" else algebra.add(x, known)


LAYERS: dict[type, Callable[..., Any]] = {
    pyg.SAGEConv: _sage,
    pyg.GraphConv: _graph_conv,
    pyg.GINConv: _gin,
    pyg.SimpleConv: _simple,
    pyg.RGCNConv: _rgcn,
    pyg.FastRGCNConv: _rgcn,
    pyg.MaskLabel: _mask_label,
    **propagations.LAYERS,
    **attentions.LAYERS,
}
"""Only these very classes are recognised, since a subclass may compute anything."""
