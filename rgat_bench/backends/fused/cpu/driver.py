"""The calls that Python makes into compiled code. Each runs without the GIL."""

from typing import Any

import numpy as np

from rgat_bench.backends.fused.cpu.kernels.compiling import DRIVER_SOURCES
from rgat_bench.backends.fused.cpu.memory import clear, take
from rgat_bench.backends.fused.cpu.native import nanoseconds
from rgat_bench.backends.fused.cpu.patching import find_lists
from rgat_bench.backends.fused.cpu.planning import PHASES_PER_LAYER, plan_layer
from rgat_bench.backends.fused.cpu.pointers import at, compiled, start_of
from rgat_bench.backends.fused.cpu.records import BatchState, Phase, Rows
from rgat_bench.backends.fused.cpu.sampling import sample
from rgat_bench.backends.fused.cpu.team import CallerSlot, Team, run_tasks, set_busy
from rgat_bench.backends.fused.cpu.timing import PLAN, SAMPLE, end_stage
from rgat_bench.host.compiled import kept_kernel


@kept_kernel(DRIVER_SOURCES)
def answer(
    team_address: int,
    slot_address: int,
    batch_address: int,
    space_address: int,
    growth_address: int,
    moments_address: int,
    trace_address: int,
    seeds: np.ndarray,
    groups: np.ndarray,
    salt: int,
    max_edges: int,
    max_cycles: int,
    logits: np.ndarray,
) -> bool:
    """Samples, plans and computes a batch. Without seeds, the batch has its subgraph already.

    Says whether it draws at most `max_edges`, and is estimated to take at most `max_cycles`.
    Nothing is computed otherwise, or if there is no room for logits.
    """
    team = at(Team, team_address)
    slot = at(CallerSlot, slot_address)
    batch = at(BatchState, batch_address)
    batch.space = space_address
    batch.table_space = space_address
    batch.growth = growth_address
    batch.moments = moments_address
    batch.trace = trace_address
    if batch.growth:
        find_lists(batch.growth, batch.graph)
    clear(batch.space)
    set_busy(team, slot, True)
    start = nanoseconds()
    fits = True
    if len(seeds):
        clear(batch.subgraph_space)
        fits = sample(batch, seeds, groups, salt, max_edges) <= max_edges
        start = end_stage(batch.trace, slot.scratch, np.int64(SAMPLE), start)
    if fits and len(logits):
        batch.logits = start_of(logits)
        fits = _plan_and_compute(team, slot, batch, max_cycles, start)
    set_busy(team, slot, False)
    return fits


@compiled
def _plan_and_compute(team: Any, slot: Any, batch: Any, max_cycles: int, start: int) -> bool:
    layers = batch.network.layer_count
    _bind_features(batch)
    phases = take(batch.space, Phase, PHASES_PER_LAYER * layers)
    for layer in range(layers):
        plan_layer(batch, layer, phases[PHASES_PER_LAYER * layer])
    end_stage(batch.trace, slot.scratch, np.int64(PLAN), start)
    cycles = 0
    for number in range(PHASES_PER_LAYER * layers):
        cycles += phases[number].cost
    if cycles > max_cycles:
        return False
    for number in range(PHASES_PER_LAYER * layers):
        run_tasks(team, slot, phases[number], np.int64(0), phases[number].task_count)
    return True


@compiled
def _bind_features(batch: Any) -> None:
    batch.tables = take(batch.space, Rows, batch.network.table_count)
    for number in range(batch.graph.input_count):
        node_type = batch.graph.input_types[number]
        batch.tables[number] = batch.graph.inputs[number]
        batch.tables[number].ids = batch.nodes[node_type].ids
        if batch.growth:
            batch.tables[number].new = batch.growth.new_rows[node_type]


@kept_kernel(DRIVER_SOURCES)
def plan(batch_address: int, layer: int, phases: int) -> None:
    plan_layer(at(BatchState, batch_address), layer, at(Phase, phases))


@kept_kernel(DRIVER_SOURCES)
def compute(team_address: int, slot_address: int, phase: int, first: int, end: int) -> None:
    """Runs some of a phase's tasks."""
    team, slot = at(Team, team_address), at(CallerSlot, slot_address)
    set_busy(team, slot, True)
    run_tasks(team, slot, at(Phase, phase), first, end)
    set_busy(team, slot, False)


@kept_kernel(DRIVER_SOURCES)
def leave_slot(team_address: int, slot_address: int) -> None:
    """Frees the caller's core after a call that raised."""
    set_busy(at(Team, team_address), at(CallerSlot, slot_address), False)
