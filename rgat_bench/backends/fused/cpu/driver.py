"""The compiled loop in which threads take a batch's tasks, with no Python between them."""

from typing import Any

import numpy as np

from rgat_bench.backends.fused.cpu.kernels.compiling import KERNEL_SOURCES, arguments_of, invoke
from rgat_bench.backends.fused.cpu.kernels.rowwise import finish, operate
from rgat_bench.backends.fused.cpu.native import (
    atomic_add,
    atomic_read,
    int64s_at,
    nanoseconds,
    start_of,
    yield_core,
)
from rgat_bench.backends.fused.cpu.tiles import add_shifts, aggregate, collect, compiled, project
from rgat_bench.files.compiled import kept_kernel

STAGES = "aggregate", "project", "wait"
_AGGREGATE, _PROJECT, _WAIT = range(len(STAGES))
TAKEN, READY, FIRST_TERM = range(3)
"""These are the columns of `times`."""
_Operate, _Finish = map(arguments_of, (operate, finish))


@kept_kernel(KERNEL_SOURCES)
def take_tasks(
    tasks: np.ndarray,
    terms: np.ndarray,
    progress: np.ndarray,
    scratch: Any,
    stage_nanoseconds: np.ndarray,
    cores_wanted: np.ndarray,
    times: np.ndarray,
) -> None:
    """Runs tasks until none is left, or until `cores_wanted[0]` shows that other work waits.

    `progress` counts the tasks that are taken and the tasks that are done, over all threads.
    For a trace, `times` has a row for each task. Otherwise it has one row, which is overwritten.
    """
    taken, done = start_of(progress), start_of(progress) + 8
    while True:
        number = atomic_add(taken, 1)
        if number >= len(tasks):
            return
        start = nanoseconds()
        while atomic_read(done) < tasks[number].after:
            yield_core()
        ready = nanoseconds()
        noted = times[min(number, len(times) - 1)]
        noted[TAKEN], noted[READY] = start, ready
        projecting = _run_task(tasks[number], terms, scratch, start_of(noted) + 8 * FIRST_TERM)
        stage_nanoseconds[_WAIT] += ready - start
        stage_nanoseconds[_PROJECT] += projecting
        stage_nanoseconds[_AGGREGATE] += nanoseconds() - ready - projecting
        atomic_add(done, 1)
        if atomic_read(start_of(cores_wanted)):
            return


@compiled
def _run_task(task: Any, terms: np.ndarray, scratch: Any, times: int) -> int:
    """Notes at `times` when each term and the task end. Returns the nanoseconds in products."""
    sums, projecting = start_of(scratch.sums) - task.first_target * task.sum_stride, 0
    for number in range(task.first_term, task.end_term):
        bound, target = terms[number], task.first_target
        while target < task.end_target:
            target, count = collect(bound, scratch, target, task.end_target)
            aggregate(bound, scratch, count, sums, task.sum_stride)
            if bound.term.shifts:
                add_shifts(bound, scratch, count, sums, task.sum_stride, task.out.width)
            if count and not bound.is_projected:
                start = nanoseconds()
                project(bound, scratch, count)
                projecting += nanoseconds() - start
        int64s_at(times)[number - task.first_term] = nanoseconds()
    _finish(task, start_of(scratch.sums))
    int64s_at(times)[task.end_term - task.first_term] = nanoseconds()
    return projecting


@compiled
def _finish(task: Any, sums: int) -> None:
    first, out, epilogue = task.first_target, task.out, task.epilogue
    stride, count, width = task.sum_stride, task.end_target - first, out.width
    operations = int64s_at(epilogue.operations)
    for number in range(epilogue.operation_count):
        kernel, constants = operations[2 * number], operations[2 * number + 1]
        invoke(kernel, _Operate(sums, stride, count, width, constants))
    rows, scales = out.address + first * out.row_bytes, out.scales + 4 * first
    arguments = _Finish(sums, stride, count, width, epilogue.bias, epilogue.slope, rows, scales)
    invoke(epilogue.kernel, arguments)
