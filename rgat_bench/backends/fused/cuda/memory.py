"""Decides what lives in GPU memory, given its size."""

from dataclasses import dataclass
from functools import partial

from rgat_bench.backends.base import Workload
from rgat_bench.backends.fused.cuda.buffers import Buffers, Capacity, trial_seeds
from rgat_bench.backends.fused.cuda.graphs import graph_bytes
from rgat_bench.backends.fused.cuda.launches import Launcher
from rgat_bench.backends.fused.cuda.layers import Layers
from rgat_bench.backends.fused.cuda.packing import Formats, PackedTerm, PackedUpdate, PaddedNetwork
from rgat_bench.backends.fused.cuda.sampler import GpuSampler
from rgat_bench.backends.fused.plan import LayerSizes, gpu_projects_first
from rgat_bench.backends.peers import Peers
from rgat_bench.backends.placement import index_bytes, memory_budget
from rgat_bench.backends.widths import round_up
from rgat_bench.errors import InputError
from rgat_bench.graph.features import DTYPES, row_bytes
from rgat_bench.graph.topology import Relation
from rgat_bench.sampling.subgraph import Subgraph

PIPELINES = 3  # while one computes, one samples and one is being answered
_FEATURE_MULTIPLE = 64
_SPARE_MARGIN = 1.25
_BYTES_TO_LOCATE_A_NODE = 12


@dataclass(frozen=True)
class MemoryPlan:
    capacity: Capacity
    trial: Subgraph
    shares_scratch: bool
    """The pipelines take turns with one set of buffers for the layers."""
    graph_on_gpu: bool
    resident_rows: int
    """This many feature rows stay on the card."""
    spare_rows: dict[str, int]
    """Each pipeline reserves this many rows of each type for a batch's cold rows."""


def projects_first(trial: Subgraph, hops: int, sizes: LayerSizes, relation: Relation) -> bool:
    return gpu_projects_first(trial.edges_within(relation, hops), sizes)


class Planner:
    def __init__(self, workload: Workload, peers: Peers | None = None) -> None:
        self._workload = workload
        self._peers = peers
        self.autotune = bool(workload.options.get("autotune"))
        self.feature_dtype = workload.feature_dtype or workload.dtype
        self.feature_width = round_up(max(workload.model.schema.widths.values()), _FEATURE_MULTIPLE)
        formats = Formats.of(DTYPES[workload.dtype])
        self.network = PaddedNetwork(workload.model.frozen_network(), self.feature_width, formats)
        self._row_bytes = row_bytes(self.feature_width, DTYPES[self.feature_dtype])

    def plan(self) -> MemoryPlan:
        budget = memory_budget(self._workload)
        if peers := self._peers:
            budget = min(peers.gather(budget // peers.member.workers_on_card))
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

    def updates(self, capacity: Capacity, trial: Subgraph, device: str) -> list[PackedUpdate]:
        def is_reached(what: str | Relation, hops: int) -> bool:
            bounds = capacity.senders[what] if isinstance(what, Relation) else capacity.nodes[what]
            return bounds[hops] > 0

        def order(hops: int, term: PackedTerm) -> bool:
            inputs = term.weights.values.shape[2]
            value = term.weights.values.itemsize
            reads_features = hops == len(self._workload.sampler.fanouts) - 1
            row = self._row_bytes if reads_features else inputs * value
            sizes = LayerSizes(inputs, term.summed_heads, term.weights.outputs, row, value)
            return projects_first(trial, hops, sizes, term.relation)

        return list(self.network.updates(is_reached, order, device))

    def _fit(self, batch: int, budget: int) -> MemoryPlan | None:
        """Fits the pipelines first. They share scratch if they must, and beside shards."""
        sampler = self._workload.sampler
        capacity = Capacity.of(sampler, batch)
        counter = Buffers("meta")
        gpu_sampler = GpuSampler(sampler, {}, capacity, counter)
        if PIPELINES * (sampler_bytes := counter.bytes) > budget:
            return None  # skips a trial batch that might not fit in host memory either
        trial = sampler.sample(trial_seeds(sampler, batch))
        updates = self.updates(capacity, trial, "meta")
        layers = Layers(
            updates, gpu_sampler, self.network.formats, Launcher(counter, self.autotune)
        )
        alone = counter.bytes
        layers.sharing_scratch(gpu_sampler)
        sharing = sampler_bytes + counter.bytes - alone
        classes = self._workload.model.shape.classes
        value = self.network.formats.values.itemsize
        logits = (batch * PIPELINES + updates[-1].layout.width) * classes * value
        room = budget - alone - sum(update.weight_bytes for update in updates) - logits
        others = PIPELINES - 1
        if self._peers:
            return self._fill_shard(self._peers, capacity, trial, room - others * sharing)
        return self._fill(capacity, trial, False, room - others * alone) or self._fill(
            capacity, trial, True, room - others * sharing
        )

    def _fill(
        self, capacity: Capacity, trial: Subgraph, shares_scratch: bool, room: int
    ) -> MemoryPlan | None:
        """Gives the room to the graph, and then to as many feature rows as it holds."""
        plan = partial(MemoryPlan, capacity, trial, shares_scratch)
        graph = trial.graph
        rows = sum(graph.node_counts.values())
        edge_bytes = graph_bytes(graph)
        if room >= edge_bytes + rows * self._row_bytes:
            return plan(True, rows, {})
        one_seed = Capacity.of(self._workload.sampler, 1).nodes
        spare = {
            name: min(count, max(one_seed[name][-1], int(_SPARE_MARGIN * len(trial.nodes[name]))))
            for name, count in graph.node_counts.items()
        }
        cold_bytes = PIPELINES * sum(spare.values()) * self._row_bytes + index_bytes(graph)
        graph_on_gpu = room - cold_bytes >= edge_bytes
        if not graph_on_gpu and room >= rows * self._row_bytes:
            return plan(False, rows, {})
        room -= cold_bytes + graph_on_gpu * edge_bytes
        return plan(graph_on_gpu, room // self._row_bytes, spare) if room >= 0 else None

    def _fill_shard(
        self, peers: Peers, capacity: Capacity, trial: Subgraph, room: int
    ) -> MemoryPlan | None:
        """Gives the room to rows first, since each card would need the whole of the graph."""
        graph = trial.graph
        nodes = sum(bounds[-1] for bounds in capacity.nodes.values())
        room -= index_bytes(graph) + PIPELINES * nodes * _BYTES_TO_LOCATE_A_NODE
        if (room := min(peers.gather(room))) < 0:  # fresh draws may give each another trial
            return None
        beside_graph = (room - graph_bytes(graph)) // self._row_bytes
        if beside_graph * peers.member.worker_count >= sum(graph.node_counts.values()):
            return MemoryPlan(capacity, trial, True, True, beside_graph, {})
        return MemoryPlan(capacity, trial, True, False, room // self._row_bytes, {})
