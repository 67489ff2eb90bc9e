"""Turns the times that the compiled driver noted into a trace's spans, by layer and relation."""

import numpy as np

from rgat_bench.backends.fused.cpu.driver import FIRST_STEP, READY, TAKEN
from rgat_bench.backends.fused.cpu.tasks import BatchTasks
from rgat_bench.models.layers import Aggregator
from rgat_bench.timeline import add_span, is_recording


def empty_times(plan: BatchTasks) -> np.ndarray:
    tasks = max(1, len(plan.tasks)) if is_recording() else 1
    return np.zeros((tasks, FIRST_STEP + len(plan.steps) + 1), np.int64)


def add_spans(plan: BatchTasks, times: np.ndarray) -> None:
    """Adds a span for each task that this thread ran, and within it one for each term."""
    if not is_recording():
        return
    program = plan.program
    for task, noted in zip(plan.tasks, times.tolist(), strict=False):
        if not noted[TAKEN]:
            continue
        add_span("wait", "stage", noted[TAKEN], noted[READY])
        add_span(program.stage_names[task["stage"]], "layer", noted[READY], max(noted))
        ends = noted[FIRST_STEP:]
        starts = [noted[READY], *ends]
        terms = plan.steps[task["first_step"] : task["end_step"]]["term"]
        for term, start, end in zip(terms, starts, ends, strict=False):
            relation = program.term_relations[term["number"]]
            name = str(relation or "own rows")
            if relation and term["aggregator"] == Aggregator.OWN:
                name += ": projecting its sources"
            add_span(name, "relation", start, end)
