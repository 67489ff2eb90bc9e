"""Times every node of a user's graph, by the module's own forward pass and by the engine."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.utils import to_torch_csr_tensor

from rgat_bench.analysis.bench_result import EveryNode
from rgat_bench.backends.base import Batch
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.requests import Request
from rgat_bench.engine.resolve import Choices, resolve
from rgat_bench.importing.calling import TooLargeError
from rgat_bench.importing.plans import Plan
from rgat_bench.importing.probes import agree
from rgat_bench.importing.whole_graph import WholeGraph
from rgat_bench.records.progress import log
from rgat_bench.runtime.settings import RunSettings


def measure_every_node(options: dict[str, Any], rounds: int) -> EveryNode | None:
    """Returns None unless the model is a user's module for nodes that keeps every edge."""
    settings = RunSettings.of(options).for_engine().model_copy(update={"prefers_workers": False})
    choices = resolve(settings, owns_process=True)
    if (
        not isinstance(choices.model, Plan)
        or choices.model.drops_edges
        or choices.dataset.task.wanted
    ):
        return None
    try:
        passes = _own_passes(choices, choices.model)
    except (TooLargeError, torch.cuda.OutOfMemoryError):
        log.warning("The module's own forward pass does not fit in memory, so it is no baseline.")
        return None
    form = min(passes, key=lambda name: _seconds(passes[name]))
    ids = np.arange(choices.dataset.node_counts[choices.dataset.task.node_type])
    # It is timed as a `Predictor` runs it, but a pass over the whole graph is not kept.
    with closing(Engine(replace(choices, owns_process=False))) as engine:
        backend = engine.backend_for()

        def answer() -> object:
            if choices.keeps_output:
                return backend.answer_batch(Batch(ids, is_pass=True))
            return engine.answer(Request(ids))

        answer()
        sides = passes[form], answer
        theirs, ours = zip(
            *([_seconds(side) for side in sides] for _ in range(rounds)), strict=True
        )
    return EveryNode(
        backend=str(choices.backend_name),
        dtype=choices.config.dtype,
        feature_dtype=options.get("feature_dtype"),
        threads=options.get("threads"),
        batch=engine.max_batchsize,
        nodes=len(ids),
        form=form,
        forward_seconds=theirs,
        seconds=ours,
    )


@torch.no_grad()
def _own_passes(choices: Choices, model: Plan) -> dict[str, Callable[[], Tensor]]:
    """A module that also takes a sparse matrix is often several times as fast on that."""
    dataset = choices.dataset
    device = choices.config.device
    caller = model.caller
    whole = WholeGraph(dataset, "it is the baseline", caller.attributes)
    readers = whole.readers_of(dataset)
    expected = whole.output(caller.converted(), readers)  # this refuses a pass that would not fit
    x = {name: rows.to(device) for name, rows in whole.rows(readers).items()}
    typed = caller.typed(whole.with_rows(x))
    edge_index = typed.edge_index

    def on(edges: dict) -> Callable[[], Tensor]:
        own = caller.converted(device)
        return torch.no_grad()(lambda: own.output(typed._replace(edge_index=edges)).cpu())

    if typed.matrices:
        return {"its own matrix": on(edge_index)}
    passes = {"edge_index": on(edge_index)}
    with suppress(Exception):
        sizes = {r: (whole.node_counts[r.target], whole.node_counts[r.source]) for r in edge_index}
        sparse = on(
            {r: to_torch_csr_tensor(e.flip(0), size=sizes[r]) for r, e in edge_index.items()}
        )
        if agree(sparse(), expected):
            passes["a CSR matrix"] = sparse
    return passes


def _seconds(job: Callable[[], object]) -> float:
    time.sleep(0.05)  # lets the other side's threads stop spinning
    start = time.perf_counter()
    job()
    return time.perf_counter() - start
