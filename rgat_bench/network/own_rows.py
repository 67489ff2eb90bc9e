"""Makes a node's own row one more edge of a sum that has the same weights, as in `GINConv`.

`W sum(x_u) + c W x_v` is `W (sum(x_u) + c x_v)`, which takes one product in place of two.
"""

from itertools import permutations

import torch

from rgat_bench.network.copies import Copy
from rgat_bench.network.description import (
    Aggregator,
    EdgeRules,
    Network,
    Table,
    Term,
    Update,
)

_ROUNDING = 1e-6


def with_own_rows_in_sums(network: Network) -> Network:
    layers = [
        {name: _joined(update, Table(number, name)) for name, update in layer.items()}
        for number, layer in enumerate(network.layers)
    ]
    return network._replace(layers=layers)


def _joined(update: Update, output: Table) -> Update:
    for (first, total), (second, own) in permutations(enumerate(update.terms), 2):
        if _are_alike(total, own, output) and (weight := _loop_weight(total, own)):
            rules = EdgeRules(loop_weight=weight, stored_loops="kept")
            others = [term for n, term in enumerate(update.terms) if n not in (first, second)]
            return update._replace(terms=[total._replace(self_loops=True, edges=rules), *others])
    return update


def _are_alike(total: Term, own: Term, output: Table) -> bool:
    return (
        (total.aggregator, own.aggregator) == (Aggregator.SUM, Aggregator.OWN)
        and total.tables(output) == own.tables(output)
        and not (total.self_loops or total.edges.operations())
        and not any(isinstance(term.weights, Copy) for term in (total, own))
    )


def _loop_weight(total: Term, own: Term) -> float | None:
    """Finds only a positive factor, because sums in integers take no negative weight."""
    ratio = float(own.weights.double().norm() / total.weights.double().norm())
    is_multiple = torch.allclose(own.weights, ratio * total.weights, rtol=_ROUNDING, atol=0)
    return ratio if is_multiple else None
