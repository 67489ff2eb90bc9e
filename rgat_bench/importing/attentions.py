"""Describes the layers that weigh each node's edges by attention."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn as pyg

from rgat_bench.importing.algebra import (
    Algebra,
    TracedRows,
    UnsupportedError,
    exact,
    mean_of_parts,
    zeros,
)
from rgat_bench.importing.messages import Messages, with_bias
from rgat_bench.network.copies import Copy
from rgat_bench.network.description import Aggregator, Attention, Matching
from rgat_bench.network.rowwise import RowOperation

UNIT_LENGTH = RowOperation("unit_length", 1e-12)


def _gat(algebra: Algebra, conv: Any, x: Any, edge_index: Any, edge_attr: Any = None) -> TracedRows:
    messages = Messages.of(algebra, conv, x, edge_index).summed().with_loops(conv.add_self_loops)
    if edge_attr is not None and conv.lin_edge:
        by_head = exact(conv.lin_edge.weight).unflatten(0, (conv.heads, -1))
        scoring = torch.einsum("hd,hdi->hi", exact(conv.att_edge[0]), by_head)
        messages = messages.with_features(edge_attr, scoring, conv.fill_value)
    shared = getattr(conv, "lin", None)
    weights = (shared or conv.lin_src).weight
    target_weights = None if shared else exact(conv.lin_dst.weight)
    vectors = exact(conv.att_src[0]), exact(conv.att_dst[0])
    term = messages._replace(aggregator=Aggregator.ATTENTION).term(
        weights,
        attention=Attention(*vectors, float(conv.negative_slope), target_weights),
        target_layer=algebra.stored(messages.target),
    )
    return _as_gat_ends(
        messages,
        conv,
        TracedRows(messages.target.node_type, zeros(len(weights)), [term], conv.heads),
    )


def _gat_v2(
    algebra: Algebra, conv: Any, x: Any, edge_index: Any, edge_attr: Any = None
) -> TracedRows:
    messages = Messages.of(algebra, conv, x, edge_index).with_loops(conv.add_self_loops)
    if edge_attr is not None:
        messages = messages.with_features(edge_attr, conv.lin_edge.weight, conv.fill_value)
    keys = algebra.linear(messages.source, conv.lin_l.weight, conv.lin_l.bias)
    matching = Matching(conv.heads, exact(conv.att[0]), float(conv.negative_slope))
    return _as_gat_ends(
        messages, conv, _matched(messages, matching, keys, messages.root(conv.lin_r))
    )


def _as_gat_ends(messages: Messages, conv: Any, out: TracedRows) -> TracedRows:
    out = _with_heads_joined(messages.algebra, conv, out)
    if residual := getattr(conv, "res", None):
        out = messages.algebra.add(out, messages.root(residual))
    return with_bias(messages.algebra, out, conv.bias)


def _with_heads_joined(algebra: Algebra, conv: Any, out: TracedRows) -> TracedRows:
    if conv.concat or conv.heads == 1:
        return out
    return algebra.linear(out, mean_of_parts(conv.out_channels, conv.heads))


def _matched(
    messages: Messages, matching: Matching, sources: TracedRows, queries: TracedRows
) -> TracedRows:
    """The sources' rows start with their keys and end with their values, which may be the same."""
    algebra = messages.algebra
    width = queries.width
    term = (
        messages.summed()
        ._replace(aggregator=Aggregator.MATCHING)
        .term(
            Copy.whole(sources.width)[-width:],
            replace(sources, heads=matching.heads * sources.width // width),
            matching=matching,
            target_layer=algebra.stored(replace(queries, heads=matching.heads)),
        )
    )
    return TracedRows(queries.node_type, zeros(width), [term], matching.heads)


def _side_by_side(algebra: Algebra, rows: TracedRows, *layers: Any) -> TracedRows:
    biases = [zeros(len(each.weight)) if each.bias is None else exact(each.bias) for each in layers]
    return algebra.linear(rows, torch.cat([each.weight for each in layers]), torch.cat(biases))


def _transformer(
    algebra: Algebra, conv: Any, x: Any, edge_index: Any, edge_attr: Any = None
) -> TracedRows:
    messages = Messages.of(algebra, conv, x, edge_index)
    if edge_attr is not None:
        messages = messages.with_features(edge_attr, conv.lin_edge.weight, joins_messages=True)
    sources = _side_by_side(algebra, messages.source, conv.lin_key, conv.lin_value)
    queries = algebra.affine(messages.root(conv.lin_query), 1 / math.sqrt(conv.out_channels))
    out = _with_heads_joined(
        algebra, conv, _matched(messages, Matching(conv.heads), sources, queries)
    )
    if not conv.root_weight:
        return out
    own = messages.root(conv.lin_skip)
    if not conv.lin_beta:
        return algebra.add(out, own)
    algebra.stored(out)
    algebra.stored(change := algebra.add(own, algebra.affine(out, -1.0)))
    on_out, on_own, on_difference = exact(conv.lin_beta.weight).chunk(3, 1)
    gate = algebra.add(
        algebra.linear(out, on_out + on_own), algebra.linear(change, on_own - on_difference)
    )
    algebra.stored(gate := algebra.apply(gate, RowOperation("sigmoid")))
    return algebra.add(out, algebra.joined(Aggregator.TIMES, [change, gate]))


def _agnn(algebra: Algebra, conv: Any, x: Any, edge_index: Any) -> TracedRows:
    messages = Messages.of(algebra, conv, x, edge_index).with_loops(conv.add_self_loops)
    algebra.stored(messages.source)
    algebra.stored(unit := algebra.apply(messages.source, UNIT_LENGTH))
    queries = algebra.linear(unit, exact(conv.beta) * Copy.whole(unit.width))
    return _matched(messages, Matching(1), algebra.concatenate([unit, messages.source]), queries)


def _rgat(
    algebra: Algebra, conv: Any, x: Any, edge_index: Any, edge_type: Any = None
) -> TracedRows:
    """Each head has one number for each end of an edge, which the first of its columns holds."""
    if conv.attention_mode != "additive-self-attention" or conv.mod:
        raise UnsupportedError("has multiplicative or modified attention")
    messages = Messages.of(algebra, conv, x, edge_index)
    heads = conv.heads
    algebra.stored(messages.source)
    firsts = Copy.whole(heads * conv.out_channels).matrix()[:, :: conv.out_channels]
    shares_softmax = conv.attention_mechanism == "across-relation"
    parts = []
    matching = Matching(
        heads, firsts.sum(1).view(heads, -1), float(conv.negative_slope), shares_softmax
    )
    bases = (conv.att, conv.basis) if conv.num_bases else None
    for own, weights in messages.by_type(edge_type, conv, bases):
        keys, queries = (firsts @ exact(each).T @ weights for each in (conv.k, conv.q))
        sources = algebra.linear(messages.source, torch.cat([keys, weights]))
        parts.append(_matched(own, matching, sources, algebra.linear(messages.target, queries)))
    terms = [term for part in parts for term in part.terms]
    algebra.stored(out := replace(parts[0], terms=terms))  # no other term may share its softmax
    return with_bias(algebra, _with_heads_joined(algebra, conv, out), conv.bias)


def _hgt(
    algebra: Algebra, conv: Any, x_dict: dict[str, TracedRows], edge_index_dict: dict
) -> dict[str, TracedRows]:
    width, heads = conv.out_channels, conv.heads

    def projected(node_type: str, after: Tensor) -> TracedRows:
        """`after` is applied to the type's keys, queries and values, side by side."""
        own = conv.kqv_lin.lins[node_type]
        return algebra.linear(x_dict[node_type], after @ exact(own.weight), after @ exact(own.bias))

    def by_head(linear: Any, relation: tuple) -> Tensor:
        return exact(linear.weight)[conv.edge_types_map[relation] :: len(conv.edge_types)].mT

    keys, queries, values = Copy.whole(3 * width).matrix().chunk(3)
    sums: dict[str, list[TracedRows]] = {name: [] for name in x_dict if name in conv.dst_node_types}
    for rows in x_dict.values():
        algebra.stored(rows)
    for relation, edges in edge_index_dict.items():
        source, _, target = relation
        priors = exact(conv.p_rel["__".join(relation)]).view(-1, 1, 1) / math.sqrt(width // heads)
        key_weights = torch.block_diag(*priors * by_head(conv.k_rel, relation)) @ keys
        value_weights = torch.block_diag(*by_head(conv.v_rel, relation)) @ values
        sources = projected(source, torch.cat([key_weights, value_weights]))
        messages = Messages.of(algebra, conv, (x_dict[source], x_dict[target]), edges)
        matching = Matching(heads, shares_softmax=True)
        sums[target].append(_matched(messages, matching, sources, projected(target, queries)))
    found = {}
    for name, parts in sums.items():
        if not parts:
            raise UnsupportedError(f"is given no edges into {name}")
        last = conv.out_lin.lins[name]
        out = algebra.linear(
            algebra.apply(algebra.total(parts), RowOperation("gelu")), last.weight, last.bias
        )
        if x_dict[name].width == width:
            share = float(exact(conv.skip[name]).sigmoid())
            out = algebra.add(algebra.affine(out, share), algebra.affine(x_dict[name], 1 - share))
        found[name] = out
    return found


LAYERS: dict[type, Callable[..., Any]] = {
    pyg.GATConv: _gat,
    pyg.GATv2Conv: _gat_v2,
    pyg.TransformerConv: _transformer,
    pyg.AGNNConv: _agnn,
    pyg.RGATConv: _rgat,
    pyg.HGTConv: _hgt,
}
