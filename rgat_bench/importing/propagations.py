"""Describes the layers that propagate rows with GCN's normalisation, often over several hops.

Where it is the same, a linear layer comes before the hops, since it usually narrows the rows.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn as pyg

from rgat_bench.importing.algebra import Algebra, TracedRows, UnsupportedError, exact, mean_of_parts
from rgat_bench.importing.messages import Messages, with_bias
from rgat_bench.network.copies import Copy
from rgat_bench.network.description import Aggregator


def _messages(algebra: Algebra, conv: Any, x: Any, edge_index: Any, edge_weight: Any) -> Messages:
    messages = Messages.of(algebra, conv, x, edge_index)
    if not getattr(conv, "normalize", True):
        return messages.weighted(edge_weight)
    loop_weight = 2.0 if getattr(conv, "improved", False) else 1.0
    return messages.normalised(edge_weight, getattr(conv, "add_self_loops", False), loop_weight)


def _polynomial(messages: Messages, weights: list[Tensor | None]) -> TracedRows:
    """Sums each number of hops times its weights, by Horner's rule. The last are never None."""
    algebra = messages.algebra
    *earlier, last = weights
    assert last is not None
    if messages.aggregator == Aggregator.MAX:
        raise UnsupportedError("takes the largest message over several hops")
    out = algebra.linear(messages.source, last)
    for hop, own in enumerate(reversed(earlier)):
        out = messages.sent(source=out) if hop else messages.sent(last)
        if own is not None:
            out = algebra.add(out, algebra.linear(messages.source, own))
    return out


def _gcn(
    algebra: Algebra, conv: Any, x: Any, edge_index: Any, edge_weight: Any = None
) -> TracedRows:
    messages = _messages(algebra, conv, x, edge_index, edge_weight)
    if messages.aggregator == Aggregator.MAX:  # this layer projects before it aggregates
        return messages.sent(None, conv.bias, algebra.linear(messages.source, conv.lin.weight))
    return messages.sent(conv.lin.weight, conv.bias)


def _sg(
    algebra: Algebra, conv: Any, x: Any, edge_index: Any, edge_weight: Any = None
) -> TracedRows:
    messages = _messages(algebra, conv, x, edge_index, edge_weight)
    return with_bias(
        algebra, _polynomial(messages, [*[None] * conv.K, conv.lin.weight]), conv.lin.bias
    )


def _ssg(
    algebra: Algebra, conv: Any, x: Any, edge_index: Any, edge_weight: Any = None
) -> TracedRows:
    shares = [conv.alpha, *[(1 - conv.alpha) / conv.K] * conv.K]
    messages = _messages(algebra, conv, x, edge_index, edge_weight)
    out = _polynomial(messages, [share * exact(conv.lin.weight) for share in shares])
    return with_bias(algebra, out, conv.lin.bias)


def _tag(
    algebra: Algebra, conv: Any, x: Any, edge_index: Any, edge_weight: Any = None
) -> TracedRows:
    messages = _messages(algebra, conv, x, edge_index, edge_weight)
    return with_bias(algebra, _polynomial(messages, [each.weight for each in conv.lins]), conv.bias)


def _mix_hop(
    algebra: Algebra, conv: Any, x: Any, edge_index: Any, edge_weight: Any = None
) -> TracedRows:
    """Each power's weights fill their own columns of the output."""
    weights: list[Tensor | None] = [None] * len(conv.lins)
    for power in conv.powers:
        own = exact(conv.lins[power].weight)
        weights[power] = torch.cat([own * (other == power) for other in conv.powers])
    return with_bias(
        algebra,
        _polynomial(_messages(algebra, conv, x, edge_index, edge_weight), weights),
        conv.bias,
    )


def _light(
    algebra: Algebra, conv: Any, x: Any, edge_index: Any, edge_weight: Any = None
) -> TracedRows:
    return _messages(algebra, conv, x, edge_index, edge_weight).sent()


def _appnp(
    algebra: Algebra, conv: Any, x: Any, edge_index: Any, edge_weight: Any = None
) -> TracedRows:
    messages = _messages(algebra, conv, x, edge_index, edge_weight)
    out = first = messages.source
    for _ in range(conv.K):
        sent = messages.sent((1 - conv.alpha) * Copy.whole(first.width), source=out)
        out = algebra.add(sent, algebra.affine(first, float(conv.alpha)))
    return out


def _gcn2(
    algebra: Algebra, conv: Any, x: Any, x_0: TracedRows, edge_index: Any, edge_weight: Any = None
) -> TracedRows:
    def mixed(weights: Tensor) -> Tensor:
        return (1 - conv.beta) * Copy.whole(conv.channels).matrix() + conv.beta * exact(weights).T

    messages = _messages(algebra, conv, x, edge_index, edge_weight)
    algebra.stored(x_0)
    if conv.weight2 is None:
        sent = messages.sent((1 - conv.alpha) * Copy.whole(conv.channels))
        return algebra.linear(
            algebra.add(sent, algebra.affine(x_0, float(conv.alpha))), mixed(conv.weight1)
        )
    sent = messages.sent((1 - conv.alpha) * mixed(conv.weight1))
    return algebra.add(sent, algebra.linear(x_0, conv.alpha * mixed(conv.weight2)))


def _arma(
    algebra: Algebra, conv: Any, x: Any, edge_index: Any, edge_weight: Any = None
) -> TracedRows:
    """The stacks lie side by side in one row, which suits an activation of single values."""

    def side_by_side(weights: Tensor) -> Tensor:
        return exact(weights).transpose(1, 2).flatten(0, 1)

    messages = _messages(algebra, conv, x, edge_index, edge_weight)
    out = messages.source
    for step in range(conv.num_layers):
        own, earlier = (0, 0) if conv.shared_weights else (step, step - 1)
        weights = (
            torch.block_diag(*exact(conv.weight[earlier])).T
            if step
            else side_by_side(conv.init_weight)
        )
        sent = messages.sent(weights, None if conv.bias is None else conv.bias[own].flatten(), out)
        out = algebra.add(
            sent, algebra.linear(messages.source, side_by_side(conv.root_weight[own]))
        )
        out = out if conv.act is None else algebra.through(conv.act, out)
    return algebra.linear(out, mean_of_parts(conv.out_channels, conv.num_stacks))


LAYERS: dict[type, Callable[..., TracedRows]] = {
    pyg.GCNConv: _gcn,
    pyg.SGConv: _sg,
    pyg.SSGConv: _ssg,
    pyg.TAGConv: _tag,
    pyg.MixHopConv: _mix_hop,
    pyg.LGConv: _light,
    pyg.APPNP: _appnp,
    pyg.GCN2Conv: _gcn2,
    pyg.ARMAConv: _arma,
}
NORMALISING = LAYERS.keys() - {pyg.GCNConv}
"""Beside `GCNConv`, these layers may count degrees."""
