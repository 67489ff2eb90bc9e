"""Describes a model as stages, each of which computes one table of rows from earlier tables.

This is more general than a `Network`, whose layers read only the layer below. It can hold a user's
module, with its skip connections, norms and linear layers, and it is what `fused` runs on a CPU.
"""

from typing import NamedTuple

from torch import Tensor

from rgat_bench.graph.topology import Relation, Schema
from rgat_bench.models.layers import NO_ACTIVATION, Aggregator, Network, Term, Update
from rgat_bench.models.rowwise import RowOperation, without_last_relu

Table = str | int
"""A node type stands for its features, and a number for the output of the stage at that index."""


class Reading(NamedTuple):
    """Binds a term to the tables that it reads."""

    term: Term
    source: Table
    target: Table
    """Attention scores the targets' rows in this table. Other terms repeat `source` here."""
    self_loops: bool = False
    """Gives each target exactly one self-loop after sampling, as `GATConv` and `GCNConv` do."""


class Stage(NamedTuple):
    """Its rows are `operations(sum of the readings + bias)`. The last stage gives the logits."""

    node_type: str
    hops: int
    """The stage computes the nodes within this many hops of a seed."""
    readings: list[Reading]
    bias: Tensor
    heads: int = 1
    operations: tuple[RowOperation, ...] = ()

    @property
    def passes_messages(self) -> bool:
        return any(reading.term.relation for reading in self.readings)


def hops_needed(stages: list[Stage]) -> int:
    return max(stage.hops + stage.passes_messages for stage in stages)


def weighs_by_degree(stages: list[Stage]) -> bool:
    terms = (reading.term for stage in stages for reading in stage.readings)
    return any(term.aggregator == Aggregator.NORMALISED for term in terms)


def stages_of(network: Network, seed_type: str) -> list[Stage]:
    stages: list[Stage] = []
    below: dict[str, Table] = {node_type: node_type for node_type in network.layers[0]}
    classifier = [(0, {seed_type: network.classifier})] if network.classifier else []
    for hops, layer in [*network.with_hops(), *classifier]:
        types = list(layer) if hops else [seed_type]
        first = len(stages)
        stages += [_stage_of(layer[node_type], node_type, hops, below) for node_type in types]
        below = {node_type: first + place for place, node_type in enumerate(types)}
    return stages


def network_of(stages: list[Stage], schema: Schema) -> Network | None:
    """Returns the stages as a network, or None if they do not have that simpler form."""
    layers: list[dict[str, Update]] = []
    below: dict[str, Table] = {node_type: node_type for node_type in schema.widths}
    last = stages[-1]
    body = stages if last.passes_messages else stages[:-1]
    for hops in reversed(range(hops_needed(stages))):
        numbers = [number for number, stage in enumerate(body) if stage.hops == hops]
        updates = {body[number].node_type: _update_of(body[number], below) for number in numbers}
        layer = {node_type: update for node_type, update in updates.items() if update}
        if not 0 < len(layer) == len(numbers):
            return None
        some = next(iter(layer.values()))
        unread = some._replace(terms=[], bias=some.bias.new_zeros(len(some.bias)))
        layers.append({node_type: layer.get(node_type, unread) for node_type in schema.widths})
        below = {body[number].node_type: number for number in numbers}
    classifier = None if last.passes_messages else _update_of(last, below)
    is_whole = last.passes_messages or classifier is not None
    return Network(layers, classifier) if layers and is_whole else None


def _stage_of(update: Update, node_type: str, hops: int, below: dict[str, Table]) -> Stage:
    readings = []
    for term in update.terms:
        source = below[term.relation.source if term.relation else node_type]
        readings.append(Reading(term, source, below[node_type] if term.attention else source))
    activation = RowOperation("leaky_relu", float(update.slope))
    operations = () if update.slope == NO_ACTIVATION else (activation,)
    return Stage(node_type, hops, readings, update.bias, update.heads, operations)


def _update_of(stage: Stage, below: dict[str, Table]) -> Update | None:
    operations, slope = without_last_relu(stage.operations)
    terms = [reading.term for reading in stage.readings]
    relations: list[Relation] = [term.relation for term in terms if term.relation]
    tables = {table for reading in stage.readings for table in (reading.source, reading.target)}
    is_plain = (
        not (operations or any(reading.self_loops for reading in stage.readings))
        and len(set(relations)) == len(relations)
        and tables <= set(below.values())
    )
    return Update(terms, stage.bias, slope, stage.heads) if is_plain else None
