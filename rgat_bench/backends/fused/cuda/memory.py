"""Decides what lives in GPU memory, given its size."""

from dataclasses import dataclass
from functools import partial

from triton import next_power_of_2

from rgat_bench.backends.base import Workload
from rgat_bench.backends.fused.cuda.buffers import Buffers
from rgat_bench.backends.fused.cuda.capacity import Capacity, trial_subgraph
from rgat_bench.backends.fused.cuda.layers import MIN_TILE, Layers, LayerStep
from rgat_bench.backends.fused.cuda.sampler import GpuSampler
from rgat_bench.backends.fused.plan import LayerSizes, gpu_projects_first
from rgat_bench.backends.placement import index_bytes, memory_budget
from rgat_bench.errors import InputError
from rgat_bench.graph.features import DTYPES, row_bytes
from rgat_bench.graph.topology import Relation
from rgat_bench.models.folded import fold, head_width_of
from rgat_bench.models.widths import round_up
from rgat_bench.sampling.subgraph import Subgraph

PIPELINES = 3  # while one computes, one samples and one is being answered
_FEATURE_MULTIPLE = 64
_SPARE_MARGIN = 1.25


@dataclass(frozen=True)
class MemoryPlan:
    capacity: Capacity
    trial: Subgraph
    graph_on_gpu: bool
    hot_rows: int
    spare_rows: dict[str, int]
    """Each pipeline reserves this many rows of each type for a batch's cold rows."""


def projects_first(trial: Subgraph, hops: int, sizes: LayerSizes, relation: Relation) -> bool:
    return gpu_projects_first(trial.edges_within(relation, hops), sizes)


class Planner:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        network = workload.model.frozen_network()
        self.dtype = DTYPES[workload.dtype]
        self.feature_dtype = workload.feature_dtype or workload.dtype
        self.feature_width = round_up(max(workload.model.schema.widths.values()), _FEATURE_MULTIPLE)
        head_width = max(MIN_TILE, next_power_of_2(head_width_of(network)))
        self.model = fold(network, self.feature_width, head_width)
        self._row_bytes = row_bytes(self.feature_width, DTYPES[self.feature_dtype])

    def plan(self) -> MemoryPlan:
        budget = memory_budget(self._workload)
        batch = wanted = self._workload.max_batchsize
        while batch and not (plan := self._fit(batch, budget)):
            batch //= 2
        if batch != wanted:
            remedy = f"--max-batchsize {batch} would" if batch else "nor does a single sample"
            raise InputError(
                f"a batch of {wanted:,} does not fit in {budget / 1e9:,.3g} GB of GPU memory; "
                f"{remedy}"
            )
        assert plan
        return plan

    def steps(self, capacity: Capacity, trial: Subgraph, device: str) -> list[LayerStep]:
        heads, hidden, value = self.model.heads, self.model.hidden, self.dtype.itemsize
        sizes = LayerSizes(self.feature_width, heads, hidden, self._row_bytes, value)
        steps = []
        for hops, layer in reversed(list(enumerate(reversed(self.model.layers)))):
            live = {r: f for r, f in layer.relations.items() if capacity.senders[r][hops]}
            order = partial(projects_first, trial, hops, sizes)
            steps += [
                LayerStep.of(
                    layer._replace(relations=live), hops, name, heads, order, self.dtype, device
                )
                for name, max_nodes in capacity.nodes.items()
                if max_nodes[hops]
            ]
            sizes = sizes._replace(inputs=hidden, row_bytes=hidden * value)
        return steps

    def _fit(self, batch: int, budget: int) -> MemoryPlan | None:
        """Fits the pipelines first, then the graph, then as many feature rows as have room."""
        sampler, graph = self._workload.sampler, self._workload.sampler.graph
        capacity = Capacity.of(sampler, batch)
        counter = Buffers("meta")
        gpu_sampler = GpuSampler(sampler, {}, capacity, counter)
        if PIPELINES * counter.bytes > budget:
            return None  # skips a trial batch that might not fit in host memory either
        trial = trial_subgraph(sampler, batch)
        Layers(self.steps(capacity, trial, "meta"), gpu_sampler, self.dtype, counter)
        weights = sum(
            f.weights.numel() for one in self.model.layers for f in one.relations.values()
        )
        logits = (batch * PIPELINES + self.model.hidden) * len(self.model.classifier)
        room = budget - PIPELINES * counter.bytes - (weights + logits) * self.dtype.itemsize

        graph_bytes = sum(array.nbytes for pair in graph.adjacency.values() for array in pair)
        rows = sum(graph.node_counts.values())
        if room >= graph_bytes + rows * self._row_bytes:
            return MemoryPlan(capacity, trial, True, rows, {})
        one_seed = Capacity.of(sampler, 1).nodes
        spare = {
            name: min(count, max(one_seed[name][-1], int(_SPARE_MARGIN * len(trial.nodes[name]))))
            for name, count in graph.node_counts.items()
        }
        cold_bytes = PIPELINES * sum(spare.values()) * self._row_bytes + index_bytes(graph)
        graph_on_gpu = room - cold_bytes >= graph_bytes
        if not graph_on_gpu and room >= rows * self._row_bytes:
            return MemoryPlan(capacity, trial, False, rows, {})
        room -= cold_bytes + graph_on_gpu * graph_bytes
        return (
            MemoryPlan(capacity, trial, graph_on_gpu, room // self._row_bytes, spare)
            if room >= 0
            else None
        )
