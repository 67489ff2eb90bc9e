"""Shares a phase's tasks between the thread that planned it and helpers, in compiled code.

A caller has a slot, and can finish its phase alone. Helpers join it while fewer than `threads`
threads are busy, and otherwise sleep in a read from a pipe.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np

from rgat_bench.backends.fused.cpu.kernels.compiling import DRIVER_SOURCES, invoke
from rgat_bench.backends.fused.cpu.memory import Scratch
from rgat_bench.backends.fused.cpu.native import (
    atomic_add,
    atomic_read,
    atomic_swap,
    nanoseconds,
    read_file,
    write_file,
    yield_core,
)
from rgat_bench.backends.fused.cpu.planning import is_worth_sharing
from rgat_bench.backends.fused.cpu.pointers import Address, Flag, Int64s, at, compiled
from rgat_bench.backends.fused.cpu.records import Phase
from rgat_bench.backends.fused.cpu.tasks import Task
from rgat_bench.backends.fused.cpu.timing import WAIT, end_stage
from rgat_bench.host.compiled import kept_kernel

# In nanoseconds. The longer spans the gap between two queries of a stream.
_MIN_PATIENCE, _MAX_PATIENCE = 20_000, 500_000


class CallerSlot(NamedTuple):
    """The counters run on from one phase to the next, so a late helper cannot take a stale task."""

    offered: Int64s
    taken: Int64s
    done: Int64s
    scratch: Annotated[int, Scratch]
    phase: Annotated[int, Phase] = 0
    shift: int = 0
    """Turns a counter's value into the number of a task in the phase."""
    is_busy: Flag = 0


class Team(NamedTuple):
    slots: Annotated[int, CallerSlot]
    slot_count: int
    threads: int
    busy: Int64s
    """Counts the callers, and the helpers that are awake."""
    is_closed: Int64s
    reader: int
    writer: int
    run_task: Address


@compiled
def set_busy(team: Any, slot: Any, is_busy: bool) -> None:
    atomic_add(team.busy, is_busy - slot.is_busy)
    slot.is_busy = is_busy


@compiled
def run_tasks(team: Any, slot: Any, phase: Any, first: int, end: int) -> None:
    if not is_worth_sharing(phase):
        for number in range(first, end):
            invoke(team.run_task, Task(phase=phase, number=number, scratch=slot.scratch))
        return
    slot.phase = phase
    slot.shift = first - slot.offered[0]
    offered = atomic_add(slot.offered, end - first) + end - first
    while atomic_read(slot.taken) < offered:
        _wake_helpers(team, slot, offered - atomic_read(slot.taken) - 1)
        _take_task(team, slot, slot.scratch)
    start = nanoseconds()
    while atomic_read(slot.done) < offered:
        yield_core()
    end_stage(phase.trace, slot.scratch, np.int64(WAIT), start)


@compiled
def _wake_helpers(team: Any, slot: Any, wanted: int) -> None:
    busy = atomic_read(team.busy)
    count = min(wanted, team.threads - busy)
    if count > 0 and atomic_swap(team.busy, busy, busy + count):
        write_file(team.writer, slot.scratch.weights, count)  # any bytes will do


@compiled
def _take_task(team: Any, slot: Any, scratch: Any) -> bool:
    while True:
        taken = atomic_read(slot.taken)
        if taken >= atomic_read(slot.offered):
            return False
        if atomic_swap(slot.taken, taken, taken + 1):
            invoke(
                team.run_task, Task(phase=slot.phase, number=taken + slot.shift, scratch=scratch)
            )
            atomic_add(slot.done, 1)
            return True


@kept_kernel(DRIVER_SOURCES)
def help_callers(team_address: int, scratch_address: int, home: int) -> None:
    """Runs until the team closes. Helpers begin their search at different slots."""
    team, scratch = at(Team, team_address), at(Scratch, scratch_address)
    while not atomic_read(team.is_closed):
        if read_file(team.reader, scratch.weights, 1) == 1:
            _help_while_needed(team, scratch, home)


@compiled
def _help_while_needed(team: Any, scratch: Any, home: int) -> None:
    """It waits for more only as long as it has worked, since other programs may want the core."""
    last_work = nanoseconds()
    patience = _MIN_PATIENCE
    while True:
        busy = atomic_read(team.busy)
        is_idle = nanoseconds() - last_work > patience
        if busy > team.threads or is_idle or atomic_read(team.is_closed):
            if atomic_swap(team.busy, busy, busy - 1):
                return
            continue
        start = nanoseconds()
        for step in range(team.slot_count):
            if _take_task(team, team.slots[(home + step) % team.slot_count], scratch):
                last_work = nanoseconds()
                patience = min(_MAX_PATIENCE, patience + last_work - start)
                break
        else:
            yield_core()
