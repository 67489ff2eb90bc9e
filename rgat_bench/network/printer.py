"""Writes a description as text, so that a user can see what their model became."""

from collections.abc import Iterator

from rgat_bench.graph.topology import ONLY_RELATION, ONLY_TYPE
from rgat_bench.network.copies import Copy
from rgat_bench.network.description import (
    FEATURES,
    NO_ACTIVATION,
    RELU,
    Aggregator,
    Network,
    Table,
    Term,
    Update,
)
from rgat_bench.network.planning import planned_updates

_AGGREGATORS = {
    Aggregator.OWN: "+ own row",
    Aggregator.SUM: "+ sum",
    Aggregator.MEAN: "+ mean",
    Aggregator.ATTENTION: "+ attention",
    Aggregator.NORMALISED: "+ degree-normalised sum",
    Aggregator.MAX: "+ maximum",
    Aggregator.MATCHING: "+ attention by keys and queries",
    Aggregator.LOOKUP: "+ embedding",
    Aggregator.TIMES: "multiplied by own row",
    Aggregator.AT_LEAST: "raised to own row",
}


def network_as_text(network: Network, seed_type: str) -> str:
    """Lists only the updates that the seed type's outputs need, with a line for each term."""
    lines = []
    for output, hops, update in planned_updates(network, seed_type):
        lines.append(_heading(network, output, hops, update))
        lines += [f"  {_term_line(network, output, term)}" for term in update.terms]
        if steps := ", ".join(_row_steps(update)):
            lines.append(f"  then {steps}")
    return "\n".join(lines)


def _heading(network: Network, output: Table, hops: int, update: Update) -> str:
    name = "classifier" if output.layer == len(network.layers) else f"layer {output.layer}"
    nodes = "nodes" if output.node_type == ONLY_TYPE else f"{output.node_type} nodes"
    reach = f"{nodes} within {hops} hop{'s' * (hops > 1)}" if hops else "the seeds"
    heads = f" in {update.heads} heads" if update.heads > 1 else ""
    return f"{name}, for {reach}: {len(update.bias):,} outputs{heads}"


def _term_line(network: Network, output: Table, term: Term) -> str:
    text = _AGGREGATORS.get(term.aggregator, f"+ {term.aggregator.name.lower()}")
    if term.relation:
        is_only = term.relation == ONLY_RELATION
        text += " over the edges" if is_only else f" over ({', '.join(term.relation)})"
    source, _ = term.tables(output)
    if term.aggregator == Aggregator.LOOKUP:
        return f"{text} of column {term.column} of {_table_name(network, source)}"
    text += f", from {_table_name(network, source)} ({term.weights.shape[1]:,} columns)"
    if isinstance(term.weights, Copy) and not term.matching:
        text += f", copied into {int(term.weights.scales.count_nonzero()):,} outputs"
    return ", ".join([text, *_edge_notes(term)])


def _table_name(network: Network, table: Table) -> str:
    if table.layer < FEATURES:
        return network.attribute_of(table).name
    return "the features" if table.layer == FEATURES else f"layer {table.layer}"


def _edge_notes(term: Term) -> Iterator[str]:
    rules = term.edges
    if term.self_loops:
        yield "with self-loops"
    if rules.weights:
        yield f"weighted by {rules.weights.attribute}"
    if rules.types:
        yield f"where {rules.types.attribute} is {rules.wanted_type}"
    if rules.features:
        yield f"with the features {rules.features.attribute}"


def _row_steps(update: Update) -> Iterator[str]:
    yield from (operation.name for operation in update.operations)
    if update.slope != NO_ACTIVATION:
        yield "relu" if update.slope == RELU else f"leaky_relu({update.slope:g})"
