"""The calls that Python makes into compiled code. Each runs without Python's lock."""

from typing import Any

import numpy as np

from rgat_bench.backends.fused.cpu.kernels.compiling import DRIVER_SOURCES
from rgat_bench.backends.fused.cpu.memory import take
from rgat_bench.backends.fused.cpu.native import nanoseconds
from rgat_bench.backends.fused.cpu.planning import PHASES_PER_LAYER, plan_layer
from rgat_bench.backends.fused.cpu.pointers import at, compiled, start_of
from rgat_bench.backends.fused.cpu.records import Batch, Phase, Rows
from rgat_bench.backends.fused.cpu.sampling import sample
from rgat_bench.backends.fused.cpu.team import Seat, Team, run_tasks, set_busy
from rgat_bench.backends.fused.cpu.timing import PLAN, SAMPLE, end_stage
from rgat_bench.host.compiled import kept_kernel


@kept_kernel(DRIVER_SOURCES)
def answer(
    team_address: int,
    seat_address: int,
    batch_address: int,
    seeds: np.ndarray,
    groups: np.ndarray,
    salt: int,
    max_edges: int,
    logits: np.ndarray,
) -> int:
    """Samples, plans and computes a batch. Without seeds, the batch has its subgraph already.

    Returns the number of edges drawn. Nothing is computed if that exceeds `max_edges`, or if there
    is no room for logits.
    """
    team, seat, batch = at(Team, team_address), at(Seat, seat_address), at(Batch, batch_address)
    edges, start, layers = 0, nanoseconds(), batch.network.layer_count
    set_busy(team, seat, True)
    if len(seeds):
        edges = sample(batch, seeds, groups, salt, max_edges)
        start = end_stage(batch.trace, seat.scratch, np.int64(SAMPLE), start)
    if edges > max_edges or not len(logits):
        set_busy(team, seat, False)
        return edges
    batch.logits = start_of(logits)
    _bind_features(batch)
    phases = take(batch.space, Phase, PHASES_PER_LAYER * layers)
    for layer in range(layers):
        plan_layer(batch, layer, phases[PHASES_PER_LAYER * layer])
    end_stage(batch.trace, seat.scratch, np.int64(PLAN), start)
    for number in range(PHASES_PER_LAYER * layers):
        run_tasks(team, seat, phases[number], np.int64(0), phases[number].task_count)
    set_busy(team, seat, False)
    return edges


@compiled
def _bind_features(batch: Any) -> None:
    batch.tables = take(batch.space, Rows, batch.network.table_count)
    for number in range(batch.graph.input_count):
        node_type = batch.graph.input_types[number]
        batch.tables[number] = batch.graph.inputs[number]
        batch.tables[number].ids = batch.nodes[node_type].ids
        if batch.new_rows:
            batch.tables[number].new = batch.new_rows[node_type]


@kept_kernel(DRIVER_SOURCES)
def plan(batch_address: int, layer: int, phases: int) -> None:
    plan_layer(at(Batch, batch_address), layer, at(Phase, phases))


@kept_kernel(DRIVER_SOURCES)
def compute(team_address: int, seat_address: int, phase: int, first: int, end: int) -> None:
    """Runs some of a phase's tasks."""
    team, seat = at(Team, team_address), at(Seat, seat_address)
    set_busy(team, seat, True)
    run_tasks(team, seat, at(Phase, phase), first, end)
    set_busy(team, seat, False)


@kept_kernel(DRIVER_SOURCES)
def leave_seat(team_address: int, seat_address: int) -> None:
    """Frees the caller's core after a call that raised."""
    set_busy(at(Team, team_address), at(Seat, seat_address), False)
