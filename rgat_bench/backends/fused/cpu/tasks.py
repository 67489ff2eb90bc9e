"""Runs one task: every term for a range of targets, and then their activations."""

from typing import Annotated, Any, NamedTuple

import numpy as np

from rgat_bench.backends.fused.cpu.attending import keep_scores
from rgat_bench.backends.fused.cpu.instruction_sets import MIN_HEAD_BYTES
from rgat_bench.backends.fused.cpu.kernels.compiling import arguments_of, invoke
from rgat_bench.backends.fused.cpu.kernels.rowwise import finish, operate
from rgat_bench.backends.fused.cpu.memory import Scratch, sum_stride
from rgat_bench.backends.fused.cpu.native import nanoseconds
from rgat_bench.backends.fused.cpu.pointers import at, compiled
from rgat_bench.backends.fused.cpu.records import (
    LOGITS,
    NONE,
    PADDED_ROWS,
    PASSED_ROWS,
    SCORES,
    Phase,
)
from rgat_bench.backends.fused.cpu.tiles import (
    OWN,
    add_shifts,
    aggregate,
    collect,
    pad,
    project,
)
from rgat_bench.backends.fused.cpu.timing import AGGREGATE, PROJECT, PROJECTION, TERM, UPDATE, note

_Operate, _Finish = map(arguments_of, (operate, finish))


class Task(NamedTuple):
    phase: Annotated[int, Phase]
    number: int
    scratch: Annotated[int, Scratch]


def run_task(address: Any) -> None:
    task = at(Task, address)
    output = task.phase.outputs
    first_task = 0
    scratch = task.scratch
    while task.number >= output.end_task:
        output, first_task = output[1], output.end_task
    first = (task.number - first_task) * output.task_size
    end = min(first + output.task_size, output.length)
    for step in range(-output.update.leaders, 1):
        is_follower = step > -output.update.leaders
        terms = (
            _over_passed_rows(output[step], scratch, first) if is_follower else output[step].terms
        )
        _run_output(output[step], terms, scratch, first, end, task.phase.trace)


@compiled
def _over_passed_rows(output: Any, scratch: Any, first: int) -> Any:
    """Returns this thread's copy of the output's only term, which reads the leader's rows."""
    bound = scratch.follower
    bound[0] = output.terms[0]
    bound.targets = 0
    bound.source.address = scratch.passed_rows - first * bound.source.row_bytes
    if output[-1].epilogue.shape.has_scales:
        bound.source.scales = scratch.passed_scales - 4 * first
    return bound


@compiled
def _run_output(output: Any, terms: Any, scratch: Any, first: int, end: int, trace: Any) -> None:
    start = nanoseconds()
    projecting = 0
    if output.kind == PADDED_ROWS:
        pad(terms, output.rows, first, end)
    elif output.kind == SCORES:
        while first < end:
            first, count = collect(terms, scratch, first, end)
            keep_scores(terms, scratch, count)
    else:
        if terms.term and terms.term.matcher.shares_softmax:
            sum_bytes = (end - first) * sum_stride(output.epilogue.shape.width)
            for place in range(sum_bytes // MIN_HEAD_BYTES):
                scratch.log_totals[place] = -np.inf
        if output.term_count:
            projecting = _run_terms(output, terms, scratch, first, end, trace)
        _finish(output, scratch, first, end - first)
    note(trace, np.int64(UPDATE), output.update.table, scratch.thread, start)
    scratch.stage_nanoseconds[PROJECT] += projecting
    scratch.stage_nanoseconds[AGGREGATE] += nanoseconds() - start - projecting


@compiled
def _run_terms(output: Any, terms: Any, scratch: Any, first: int, end: int, trace: Any) -> int:
    """Lists each tile before the last one's product, which fetches its rows from memory.

    Returns the nanoseconds that it spent in products.
    """
    width = output.epilogue.shape.width
    stride = sum_stride(width)
    sums = scratch.sums - first * stride
    projecting = 0
    number = 0
    begun = nanoseconds() if trace else 0
    target, count = collect(terms, scratch, first, end)
    while number < output.term_count:
        bound = terms[number]
        is_sender = bound.aggregator == OWN and bound.term.relation != NONE
        aggregate(bound, scratch, count, sums, stride)
        if is_sender and bound.source_scores:
            keep_scores(bound, scratch, count)
        if bound.term.shifts and not is_sender:
            add_shifts(bound, scratch, count, width)
        aggregated = count
        ends_term = target >= end
        number += ends_term
        next_rows = 0
        next_row_bytes = 0
        if number < output.term_count:
            target, count = collect(terms[number], scratch, first if ends_term else target, end)
            next_row_bytes = terms[number].source.row_bytes
            next_rows = scratch.wanted_count
        if aggregated and not bound.is_projected:
            start = nanoseconds()
            project(bound, scratch, aggregated, next_rows, next_row_bytes)
            projecting += nanoseconds() - start
        if trace and ends_term:
            note(trace, PROJECTION if is_sender else TERM, bound.term.number, scratch.thread, begun)
            begun = nanoseconds()
    return projecting


@compiled
def _finish(output: Any, scratch: Any, first: int, count: int) -> None:
    out = output.rows
    epilogue = output.epilogue
    sums = scratch.sums
    width = epilogue.shape.width
    stride = sum_stride(width)
    for number in range(epilogue.operation_count):
        kernel = epilogue.operations[2 * number]
        constants = epilogue.operations[2 * number + 1]
        invoke(
            kernel,
            _Operate(sums=sums, stride=stride, count=count, width=width, constants=constants),
        )
    if output.kind != LOGITS:
        rows = out.address + first * out.row_bytes
        scales = out.scales + 4 * first
        if output.kind == PASSED_ROWS:
            rows = scratch.passed_rows
            scales = scratch.passed_scales + 0
        _store(epilogue, sums, count, rows, scales)
        return
    padded = scratch.spare_row
    columns = output.update.logit_columns
    for row in range(count):
        _store(epilogue, sums + row * stride, np.int64(1), padded + 0, np.int64(0))
        logits = at(np.float32, out.address + (first + row) * out.row_bytes)
        for column in range(out.width):
            logits[column] = padded[columns[column] if columns else column]


@compiled
def _store(epilogue: Any, sums: int, count: int, rows: int, scales: int) -> None:
    arguments = _Finish(
        sums=sums,
        stride=sum_stride(epilogue.shape.width),
        count=count,
        width=epilogue.shape.width,
        bias=epilogue.bias,
        slope=epilogue.slope,
        out=rows,
        out_scales=scales,
    )
    invoke(epilogue.kernel, arguments)
