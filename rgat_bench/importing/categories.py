"""Finds the columns that a network reads as categories, and checks that they hold only those."""

from collections.abc import Mapping

import numpy as np

from rgat_bench.graph.source import GraphSource
from rgat_bench.graph.topology import Attribute, Graph
from rgat_bench.importing.algebra import UnsupportedError
from rgat_bench.network.description import FEATURES, Aggregator, Network
from rgat_bench.network.edges import as_rows
from rgat_bench.network.planning import planned_updates

X = "x"
"""Stands for the features, where an attribute's name would be."""
Categories = dict[tuple[Attribute, int], int]
"""Gives the number of categories in a column of an attribute."""

_PIECE_VALUES = 1 << 24
_MAX_CATEGORIES = 1 << 24  # kernels read them in fp32


def categories_of(network: Network, seed_type: str) -> Categories:
    found: Categories = {}
    for output, _, update in planned_updates(network, seed_type):
        for term in (term for term in update.terms if term.aggregator == Aggregator.LOOKUP):
            table = term.tables(output)[0]
            count = term.weights.shape[1]
            is_features = table.layer == FEATURES
            key = (
                Attribute(table.node_type, X) if is_features else network.attribute_of(table),
                term.column,
            )
            found[key] = min(count, found.get(key, count))
    return found


def types_of(network: Network, seed_type: str) -> Categories:
    """Does for the edges' types what `categories_of` does for the nodes."""
    found: Categories = {}
    for term in (
        term for each in planned_updates(network, seed_type) for term in each.update.terms
    ):
        if term.relation and (types := term.edges.types):
            key = Attribute(term.relation, types.attribute), types.number
            found[key] = max(term.edges.wanted_type + 1, found.get(key, 0))
    return found


def require_categories(dataset: GraphSource, graph: Graph, categories: Categories) -> None:
    """A module that is left to run as it is says itself what is wrong with a category."""
    for attribute in {attribute for attribute, _ in categories}:
        node_type = str(attribute.owner)
        is_features = attribute.name == X
        if is_features and dataset.feature_dtype != "fp32":
            raise UnsupportedError(
                f"it looks up categories, which {dataset.feature_dtype} would round"
            )
        count = graph.node_counts[node_type]
        step = max(1, _PIECE_VALUES // dataset.schema.widths[node_type])
        for ids in (np.arange(start, min(start + step, count)) for start in range(0, count, step)):
            rows = (
                dataset.given_rows(node_type)(ids).numpy()
                if is_features
                else graph.read(attribute, ids)
            )
            if fault := category_fault(categories, attribute, rows):
                raise UnsupportedError(fault)


def category_fault(
    categories: Mapping[tuple[Attribute, int], int], attribute: Attribute, rows: np.ndarray
) -> str | None:
    for (own, column), count in categories.items():
        if own == attribute:
            values = as_rows(rows)[:, column]
            limit = min(count, _MAX_CATEGORIES)
            if not ((values >= 0) & (values < limit)).all():
                return (
                    f"column {column} of {attribute} has a category outside 0 to {limit - 1:,}, "
                    "for which the model has learned no weights"
                )
    return None
