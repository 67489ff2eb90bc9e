"""Rewrites a term so that it reads balanced rows and still gives the same result."""

from typing import NamedTuple

from torch import Tensor

from rgat_bench.graph.features import Columns
from rgat_bench.models.layers import Term, map_tensors


class BalancedTerm(NamedTuple):
    term: Term
    """Has the columns' spreads in its weights."""
    shifts: Tensor | None = None
    """A target adds these to its outputs, times the sum of its edges' weights."""
    score_shifts: Tensor | None = None
    """Every edge adds these to its heads' scores, before the leaky ReLU."""


def over_balanced_rows(term: Term, source: Columns | None, target: Columns | None) -> BalancedTerm:
    """The centres stay out of the weights, where a narrow number format would round them."""
    if not (source or target):
        return BalancedTerm(term)
    exact: Term = map_tensors(term, Tensor.double)
    shifts = exact.weights @ source.centres.double() if source else None
    balanced = exact._replace(weights=_spread(exact.weights, source))
    score_shifts = None
    if attention := exact.attention:
        ends = zip(exact.score_vectors(), (source, target), strict=True)
        score_shifts = sum(vectors @ end.centres.double() for vectors, end in ends if end)
        attention = attention._replace(target_weights=_spread(exact.target_weights, target))
        balanced = balanced._replace(attention=attention)
    return BalancedTerm(*map_tensors((balanced, shifts, score_shifts), Tensor.float))


def _spread(weights: Tensor, columns: Columns | None) -> Tensor:
    return weights * columns.spreads if columns else weights
