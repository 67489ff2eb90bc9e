"""Refuses a description whose parts do not fit, since kernels read it without checking a bound."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from rgat_bench.errors import InputError
from rgat_bench.graph.topology import Attribute, Relation, Schema
from rgat_bench.network.copies import Copy
from rgat_bench.network.description import FEATURES, Aggregator, Network, Table, Term, Update
from rgat_bench.network.rowwise import ROW_OPERATIONS


class MalformedNetworkError(InputError):
    pass


def verify_network(
    network: Network, schema: Schema, attributes: Mapping[Attribute, np.ndarray], outputs: int
) -> None:
    """Checks the network against the graph's types, relations and attributes."""
    if not network.layers:
        raise MalformedNetworkError("the model describes no layer")
    for number, layer in enumerate(network.layers):
        if odd := ", ".join(sorted(map(str, layer.keys() ^ schema.widths.keys()))):
            raise MalformedNetworkError(
                f"layer {number} of the model and the graph differ in the node types {odd}"
            )
    verifier = _Verifier(network, schema, attributes)
    for output, update in network.updates(schema.seed_type).items():
        if fault := next(verifier.faults(output, update), None):
            where = f"layer {output.layer} of the model, for {output.node_type}"
            if output.layer == len(network.layers):
                where = "the model's classifier"
            raise MalformedNetworkError(f"{where}: {fault}")
        verifier.widths[output] = len(update.bias)
    if (found := verifier.widths[network.logits(schema.seed_type)]) != outputs:
        raise MalformedNetworkError(f"the model has {found:,} outputs for {outputs:,} classes")


class _Verifier:
    """Only an update's first fault is taken, so each check may rely on the earlier ones."""

    def __init__(
        self, network: Network, schema: Schema, attributes: Mapping[Attribute, np.ndarray]
    ) -> None:
        self._network = network
        self._schema = schema
        self._columns = {key: math.prod(rows.shape[1:]) for key, rows in attributes.items()}
        self.widths = {Table(FEATURES, name): width for name, width in schema.widths.items()}
        """Has each table that the next update may read."""
        for layer in range(FEATURES - len(network.inputs), FEATURES):
            for table in (Table(layer, name) for name in schema.widths):
                if (attribute := network.attribute_of(table)) in self._columns:
                    self.widths[table] = self._columns[attribute]

    def faults(self, output: Table, update: Update) -> Iterator[str]:
        yield from _update_faults(update)
        for term in update.terms:
            yield from self._wiring_faults(output, term)
            yield from self._attribute_faults(term)
            where = tuple(term.relation) if term.relation else "the node's own row"
            for fault in self._size_faults(output, update, term):
                yield f"for {where}, {fault}"

    def _wiring_faults(self, output: Table, term: Term) -> Iterator[str]:
        aggregator = term.aggregator
        relation = term.relation
        if not (isinstance(aggregator, Aggregator) and isinstance(relation, Relation | None)):
            yield "a term takes an `Aggregator`, weights, and one of `schema.relations`"
        if aggregator.reads_edges != bool(relation):
            yield f"{aggregator.name} {'takes no' if relation else 'needs a'} relation"
        if relation and not self._leads_into(relation, output):
            yield f"{tuple(relation)} is not a relation into this type"
        is_within_type = relation and relation.source == relation.target
        if (aggregator == Aggregator.NORMALISED or term.self_loops) and not is_within_type:
            yield "NORMALISED and self-loops need a relation within one node type"
        if (aggregator == Aggregator.ATTENTION) != bool(term.attention):
            yield "ATTENTION needs attention vectors, and no other aggregator takes them"
        if (aggregator == Aggregator.MATCHING) != bool(term.matching):
            yield "MATCHING needs a `Matching`, and no other aggregator takes one"
        if not all(t in self.widths and t.layer < output.layer for t in term.tables(output)):
            yield "a term can read only an earlier layer, the features or a node's attribute"

    def _leads_into(self, relation: Relation, output: Table) -> bool:
        is_classifier = output.layer == len(self._network.layers)
        is_known = relation in self._schema.relations
        return is_known and relation.target == output.node_type and not is_classifier

    def _attribute_faults(self, term: Term) -> Iterator[str]:
        rules = term.edges
        read = [column for column in (rules.weights, rules.types) if column]
        for name, number in [*read, *([(rules.features.attribute, 0)] if rules.features else [])]:
            columns = self._columns.get(Attribute(term.relation, name), 0) if term.relation else 0
            if not 0 <= number < columns:
                yield f"the term's edges have no attribute {name} with a column {number}"
        if rules.features and not term.reads_targets:
            yield "only attention reads the features of edges"

    def _size_faults(self, output: Table, update: Update, term: Term) -> Iterator[str]:
        source, target = (self.widths[table] for table in term.tables(output))
        outputs = len(update.bias)
        if isinstance(term.weights, Copy):
            yield from _copy_faults(term, term.weights)
        if term.aggregator == Aggregator.LOOKUP:
            if not 0 <= term.column < source:
                yield f"the categories are in column {term.column} of {source}"
            yield from _shape_faults("`weights`", term.weights, outputs, term.weights.shape[-1])
            return
        yield from _shape_faults("`weights`", term.weights, outputs, source)
        yield from _attention_faults(update, term, target)
        yield from _matching_faults(update, term, source, target)
        if (features := term.edges.features) and term.relation:
            columns = self._columns[Attribute(term.relation, features.attribute)]
            rows = target if term.matching else update.heads
            yield from _shape_faults("the edges' `weights`", features.weights, rows, columns)


def _update_faults(update: Update) -> Iterator[str]:
    if not (isinstance(update.bias, Tensor) and update.bias.ndim == 1):
        yield "the bias must be a tensor with one value for each output"
    if update.heads < 1 or len(update.bias) % update.heads:
        yield f"{len(update.bias)} outputs do not divide into {update.heads} heads"
    for name, *constants in update.operations:
        if name not in ROW_OPERATIONS:
            yield f"the row operation {name!r} is none of {', '.join(ROW_OPERATIONS)}"
        if {torch.as_tensor(each).shape for each in constants} - {(), (1,), update.bias.shape}:
            yield f"a constant of {name} must be one number, or one for each output"


def _copy_faults(term: Term, copy: Copy) -> Iterator[str]:
    if term.aggregator in (Aggregator.ATTENTION, Aggregator.LOOKUP):
        yield f"{term.aggregator.name} needs a matrix, and not a copy"
    yield from _shape_faults("a copy's `scales`", copy.scales, len(copy))
    if not ((copy.columns >= 0) & (copy.columns < copy.inputs)).all():
        yield f"a copy reads a column outside 0 to {copy.inputs - 1}"


def _attention_faults(update: Update, term: Term, target: int) -> Iterator[str]:
    if not term.attention:
        return
    outputs = len(update.bias)
    name = f"an attention vector of an update with heads={update.heads}"
    for vectors in (term.attention.source, term.attention.target):
        yield from _shape_faults(name, vectors, update.heads, outputs // update.heads)
    name = "`target_weights` (by default `weights`)"
    yield from _shape_faults(name, term.target_weights, outputs, target)


def _matching_faults(update: Update, term: Term, source: int, target: int) -> Iterator[str]:
    if not (matching := term.matching):
        return
    outputs = len(update.bias)
    if matching.heads != update.heads:
        yield f"the matching has {matching.heads} heads, and its update has {update.heads}"
    key_width = matching.heads * source if term.has_folded_keys else min(source, outputs)
    if target != key_width or not (term.has_folded_keys or key_width == outputs):
        yield f"keys of {key_width} columns do not fit queries of {target} and {outputs} outputs"
    if matching.vectors is not None:
        by_head = matching.heads, key_width // matching.heads
        yield from _shape_faults("`vectors`", matching.vectors, *by_head)
    if matching.value_bias is not None:
        yield from _shape_faults("`value_bias`", matching.value_bias, outputs)


def _shape_faults(name: str, tensor: Tensor, *shape: int) -> Iterator[str]:
    if (found := list(getattr(tensor, "shape", ()))) != list(shape):
        yield f"{name} has the shape {found}, not {list(shape)}"
