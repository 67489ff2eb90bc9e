"""Checks, on the user's own graph, that kernels compiled for this device give the model's answers.

It answers one full batch on every thread at once, each in another order. So the reference model and
the CPU's sampler work only once, and threads that share a buffer by mistake still show.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from rgat_bench.backends.base import Backend, Workload
from rgat_bench.engine.checking.comparing import (
    Comparison,
    comparer_for,
    relative_errors,
    typical_logit,
)
from rgat_bench.engine.checking.oracle import given_rows, oracle_for
from rgat_bench.engine.resolve import Choices
from rgat_bench.errors import KernelError
from rgat_bench.graph.source import evenly_spaced
from rgat_bench.graph.topology import Graph
from rgat_bench.sampling.sampler import BATCH_NUMBER

_COMPARED = (
    4  # at the official size, the reference model takes a CPU a fraction of a second for each
)
_MARGIN = 2  # a fault is far beyond the tolerance, and `verify` judges what is near it


def require_agreement(
    choices: Choices, workload: Workload, backend: Backend, tolerance: float
) -> None:
    dataset = choices.source
    size = workload.max_batchsize
    hubs = hubs_for(workload.sampler.graph, workload.sampler.seed_type)[:size]
    seeds = np.resize(evenly_spaced(dataset.node_counts[workload.sampler.seed_type], size), size)
    seeds[: len(hubs)] = hubs
    places = np.union1d(np.arange(len(hubs)), evenly_spaced(size, _COMPARED - len(hubs) + 1))

    def answer(shift: int) -> Tensor:
        BATCH_NUMBER.set(0)
        return torch.as_tensor(backend.predict(np.roll(seeds, shift))).cpu().roll(-shift, 0)

    with ThreadPoolExecutor(count := backend.concurrency) as threads:
        first, *others = threads.map(answer, [number * size // count for number in range(count)])
    if first.ndim == 2:  # a few samples would miss a fault that spoils only some rows
        places = np.union1d(places, first.isnan().any(1).nonzero()[:1, 0].numpy())
    oracle = oracle_for(choices.model.as_oracle(dataset), dataset, given_rows(dataset))
    BATCH_NUMBER.set(0)
    expected = oracle.logits(
        comparer_for(backend, workload, oracle, tolerance).sampler.sample(seeds), places
    )
    compared = Comparison(seeds, places, first[places], expected, saw_draws=False)
    typical = typical_logit([compared])
    what = f"{choices.backend_name} on {workload.device}"
    if (errors := relative_errors(compared, typical)).max() > _MARGIN * tolerance:
        raise KernelError(
            f"{what} differs from the reference model for {workload.sampler.seed_type} "
            f"{seeds[places[int(errors.argmax())]]}, by {errors.max():.2g} of its largest logit"
        )
    if first.ndim == 1:  # a class may change with the rounding
        return
    for other in (each for each in others if not torch.equal(each, first)):
        again = compared._replace(found=other.float(), expected=first.float())
        if relative_errors(again, typical).max() > _MARGIN * tolerance:
            raise KernelError(f"{what} gives other answers when its batches overlap")


def hubs_for(graph: Graph, seed_type: str) -> list[int]:
    """Returns the seed type's largest hub, and a neighbour of the graph's if that is another's."""
    found = []
    by_size = sorted(graph.adjacency, key=graph.largest_degrees.__getitem__, reverse=True)
    if own := [relation for relation in by_size if relation.target == seed_type]:
        found.append(graph.hubs[own[0]])
    largest = by_size[0]
    if (
        largest.target != seed_type
        and largest.source == seed_type
        and graph.largest_degrees[largest]
    ):
        offsets, sources = graph.adjacency[largest]
        found.append(int(sources[offsets[graph.hubs[largest]]]))
    return found
