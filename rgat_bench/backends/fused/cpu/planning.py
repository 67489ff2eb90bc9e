"""Plans a batch's layer in compiled code: the order of each term's products, and the tasks."""

from typing import Any

import numpy as np

from rgat_bench.backends.fused.cpu.degrees import weigh_by_degree
from rgat_bench.backends.fused.cpu.kernels.attention import HEAD_GROUP
from rgat_bench.backends.fused.cpu.memory import take, take_zeroed
from rgat_bench.backends.fused.cpu.pointers import at, compiled
from rgat_bench.backends.fused.cpu.records import (
    CACHED_BYTES,
    LOGITS,
    NONE,
    PADDED_ROWS,
    PASSED_ROWS,
    ROWS,
    SCORES,
    WHOLE_SHARE,
    BoundTerm,
    Edges,
    Output,
    Phase,
    Rows,
)
from rgat_bench.backends.fused.cpu.tiles import ATTENTION, MATCHING, MAX, NORMALISED, OWN

PHASES_PER_LAYER = 2
"""Senders are projected or scored in the first, and the layer's rows are computed in the second."""
_TASKS_PER_THREAD = 4
_MIN_TASK_CYCLES = 60_000  # handing over a smaller task would cost more than it saves
_MIN_SHARED_CYCLES = 400_000  # a smaller phase is about over before a helper has woken
_MIN_SAVED_ROWS = 32  # projecting first adds a phase, and reads its rows from another core's cache
_MIN_SAVED_SHARE = 0.2
_SCORING_AHEAD_COST = 3  # scoring a sender beforehand reads its row once more


@compiled
def plan_layer(batch: Any, layer: int, phases: Any) -> None:
    """Fills in the layer's phases, and gives its tables their memory."""
    network = batch.network
    updates = network.updates[network.layer_starts[layer]]
    count = network.layer_starts[layer + 1] - network.layer_starts[layer]
    terms = 0
    for number in range(count):
        terms += updates[number].term_count
    for number, room in enumerate((terms, count)):
        outputs = take_zeroed(batch.space, Output, room)
        phases[number] = Phase(
            outputs=outputs, output_count=0, task_count=0, cost=0, trace=batch.trace
        )
    for number in range(count):
        _plan_update(batch, updates[number], phases[0], phases[1])
    for number in range(PHASES_PER_LAYER):
        _cut_into_tasks(batch, phases[number])


@compiled
def _plan_update(batch: Any, update: Any, projections: Any, phase: Any) -> None:
    nodes = batch.nodes[update.node_type]
    output = _add_output(phase, update, update.epilogue, nodes.reached[update.hops])
    if update.logit_count:
        first = batch.logits + 4 * update.first_logit
        row_bytes = 4 * batch.network.classes
        _set_rows(output.rows, first, update.logit_count, row_bytes)
        output.kind = LOGITS
    elif update.is_passed_on:
        shape = update.epilogue.shape
        output.kind = PASSED_ROWS
        _set_rows(output.rows, np.int64(0), shape.width, shape.row_bytes)
        batch.tables[update.table] = output.rows
    else:
        _take_rows(batch.table_space, output)
        output.kind = ROWS if update.epilogue.kernel else PADDED_ROWS
        batch.tables[update.table] = output.rows
        batch.tables[update.table].ids = nodes.places
    output.terms = take_zeroed(batch.space, BoundTerm, update.term_count + 1)
    output.terms.targets = nodes.ids if nodes.places else 0
    output.terms.source = batch.tables[update.padded_table]  # an update that pads has no term
    for number in range(update.term_count if output.length else 0):
        term = update.terms[number]
        bound = output.terms[output.term_count]
        bound.term = term
        bound.aggregator = term.aggregator
        bound.targets = output.terms.targets
        bound.source = batch.tables[term.source_table]
        bound.target = batch.tables[term.target_table]
        bound.is_projected = term.is_projected
        cost = term.costs.weights + output.length * (term.costs.row + term.costs.edge)
        if term.relation != NONE:
            cost = _plan_edges(batch, output, bound, projections)
        output.cost += cost
        output.term_count += cost > 0


@compiled
def _add_output(phase: Any, update: Any, epilogue: Any, count: int) -> Any:
    output = phase.outputs[phase.output_count]
    phase.output_count += 1
    output.update = update
    output.epilogue = epilogue
    output.length = count
    output.cost = count * epilogue.shape.width // 4
    return output


@compiled
def _take_rows(space: Any, output: Any) -> None:
    shape = output.epilogue.shape
    count = output.length
    address = take(space, np.uint8, count * shape.row_bytes)
    _set_rows(output.rows, address + 0, shape.width, shape.row_bytes)
    output.rows.is_large = count * shape.row_bytes > CACHED_BYTES
    if shape.has_scales:
        output.rows.scales = take(space, np.float32, count)


@compiled
def _set_rows(rows: Any, address: int, width: int, row_bytes: int) -> None:
    rows[0] = Rows(
        address=address, width=width, row_bytes=row_bytes, scales=0, ids=0, new=0, is_large=0
    )


@compiled
def _plan_edges(batch: Any, output: Any, bound: Any, projections: Any) -> int:
    """Gives a term its edges, and the cheaper order. Returns its cost, or 0 if it has no edge."""
    term = bound.term
    costs = bound.term.costs
    stored = batch.graph.relations[term.relation]
    if batch.edges:
        bound.edges = batch.edges[term.relation]
        bound.ids = batch.nodes[stored.target_type].ids
    else:
        bound.edges = Edges(offsets=stored.offsets, sources=stored.sources, places=0)
    edges, live_targets = 0, 0
    for target in range(output.length):
        node = bound.targets[target] if bound.targets else target
        degree = bound.edges.offsets[node + 1] - bound.edges.offsets[node] + term.self_loops
        edges = edges + degree
        live_targets = live_targets + (degree > 0)
    if not edges:
        return 0
    edges = 1 + edges * term.edges.wanted_share // WHOLE_SHARE
    live_targets = min(live_targets, edges)
    if term.aggregator == NORMALISED:
        weigh_by_degree(batch, output, bound, stored)
    if term.is_projected:
        return edges * costs.projected_edge
    nodes = batch.nodes[stored.source_type]
    reached = nodes.reached[output.update.hops + 1]
    scoring = costs.scoring * min(edges, _SCORING_AHEAD_COST * reached)
    aggregating_first = edges * costs.edge + scoring + live_targets * costs.row
    adding = edges * costs.projected_edge
    sender_cost = costs.row + costs.edge + costs.scoring + costs.projected_edge
    saved = int((1 - _MIN_SAVED_SHARE) * aggregating_first) - adding - _MIN_SAVED_ROWS * costs.row
    max_senders = reached if term.must_project_first else saved // sender_cost
    may_project = max_senders > 0 and term.aggregator not in (MAX, MATCHING)
    if may_project and _project_first(batch, output, bound, projections, max_senders):
        return adding
    if scoring < edges * costs.scoring:
        senders = nodes.ids if nodes.places else at(np.int64, 0)
        _add_senders(
            batch, output, bound, projections, senders, reached, nodes.places
        ).kind = SCORES
    return costs.weights + aggregating_first


@compiled
def _project_first(batch: Any, output: Any, bound: Any, phase: Any, max_senders: int) -> bool:
    """Splits a term into the projection of its senders and their sums, if they are few enough."""
    term = bound.term
    update = output.update
    source_type = batch.graph.relations[term.relation].source_type
    nodes = batch.nodes[source_type]
    count = nodes.reached[update.hops + 1]
    places = nodes.places
    senders = nodes.ids if places else at(np.int64, 0)
    # If there is only one relation, every node that was reached sends, or very nearly.
    if count > max_senders or batch.graph.relation_count > 1 or term.edges.types:
        size = count if batch.edges else batch.graph.node_counts[source_type]
        senders = take(batch.space, np.int64, min(count, max_senders) + 1)
        places = take(batch.space, np.int64, size)
        is_listed = take_zeroed(batch.space, np.uint8, size)
        count = _list_senders(bound, output.length, is_listed, senders, max_senders)
        if count > max_senders:
            return False
        for place in range(count):
            places[senders[place]] = place
    projection = _add_senders(batch, output, bound, phase, senders, count, places)
    _take_rows(batch.space, projection)
    projection.cost += term.costs.weights + count * term.costs.row
    bound.source = projection.rows
    bound.is_projected = 1
    bound.source.ids = places
    return True


@compiled
def _add_senders(
    batch: Any, output: Any, bound: Any, phase: Any, senders: Any, count: int, places: Any
) -> Any:
    """Adds an output with a row for each of a term's senders. With attention it scores them."""
    term = bound.term
    added = _add_output(phase, output.update, output.update.plain_epilogue, count)
    added.cost += count * (term.costs.edge + term.costs.scoring)
    added.terms = take_zeroed(batch.space, BoundTerm, 1)
    added.term_count = 1
    own = added.terms
    own.term = term
    own.aggregator = OWN
    own.source = bound.source
    own.targets = senders
    if term.aggregator == ATTENTION:
        padded_heads = (term.product.heads + HEAD_GROUP - 1) & -HEAD_GROUP
        own.source_scores = take(batch.space, np.float32, count * padded_heads)
        bound.source_scores = own.source_scores
        bound.sender_places = places
    return added


@compiled
def _list_senders(bound: Any, targets: int, is_listed: Any, senders: Any, max_senders: int) -> int:
    """Counts and lists the distinct sources, and stops as soon as there are too many."""
    offsets = bound.edges.offsets
    sources = bound.edges.sources
    count = 0
    types = bound.term.edges.types
    places = bound.edges.places
    wanted = bound.term.edges.wanted_type
    for target in range(targets):
        node = bound.targets[target] if bound.targets else target
        end = offsets[node + 1]
        for edge in range(offsets[node], end + bound.term.self_loops):
            if types and types[places[edge] if places else edge] != wanted:
                continue
            senders[count] = source = sources[edge] if edge < end else node
            count += 1 - is_listed[source]
            is_listed[source] = 1
            if count > max_senders:
                return count
    return count


@compiled
def _cut_into_tasks(batch: Any, phase: Any) -> None:
    """Gives the tasks about equal costs, so that the threads finish close together."""
    for number in range(phase.output_count):
        phase.cost += phase.outputs[number].cost
    task_cost = max(_MIN_TASK_CYCLES, phase.cost // (_TASKS_PER_THREAD * batch.threads))
    block = batch.network.block_rows
    for number in range(phase.output_count):
        output = phase.outputs[number]
        if output.kind == PASSED_ROWS:  # the tasks of its chain's last output run it
            output[1].cost += output.cost
        else:
            blocks = output.length // max(1, output.cost // task_cost) // block + 1
            output.task_size = min(blocks * block, output.update.max_task_targets)
            phase.task_count += -(-output.length // output.task_size)
        output.end_task = phase.task_count


@compiled
def is_worth_sharing(phase: Any) -> bool:
    return phase.task_count > 1 and phase.cost >= _MIN_SHARED_CYCLES
