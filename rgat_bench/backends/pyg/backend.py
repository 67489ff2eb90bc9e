"""Samples each batch, fetches its rows and runs the model, on one of two streams."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np
import torch
import torch_geometric
from torch import Tensor

from rgat_bench.backends.base import Batch, Output, SubgraphBackend, Workload
from rgat_bench.backends.capabilities import Capabilities
from rgat_bench.backends.placement import (
    PlacedTable,
    describe_placement,
    index_bytes,
    memory_budget,
    place_features,
    placement_of,
)
from rgat_bench.backends.pyg.model import PygBatch, PygModel
from rgat_bench.backends.pyg.whole_pass import WholePass
from rgat_bench.backends.streams import BatchStream, Pool
from rgat_bench.errors import InputError, RunError
from rgat_bench.graph.features import DTYPES, FeatureTable, row_bytes
from rgat_bench.graph.formats import FEATURE_FORMATS, FLOAT_FORMATS
from rgat_bench.host.devices import CPU, GPU, is_gpu
from rgat_bench.host.limits import free_memory, has_private_limit
from rgat_bench.importing.allocations import Allocations
from rgat_bench.importing.loaders.plan import LoaderPlan
from rgat_bench.importing.plans import NetworkPlan, SubgraphPlan, WholeGraphPlan
from rgat_bench.importing.whole_graph import APPROXIMATE
from rgat_bench.network.copies import COPY
from rgat_bench.network.description import ALL_OPERATIONS
from rgat_bench.network.interpreter import RowsByType
from rgat_bench.records.results import Optimisation
from rgat_bench.sampling.sampler import NeighbourSampler, SamplerOnGpu
from rgat_bench.sampling.subgraph import Subgraph

_STREAMS = 2  # one copies while the other computes
_MAX_GPU_THREADS = 8  # the others sample meanwhile, on the CPU
_ON_CPU = Capabilities(
    dtypes=FLOAT_FORMATS,
    feature_dtypes=FEATURE_FORMATS,
    operations={*ALL_OPERATIONS, COPY},
    shards_features=True,
    takes_times=True,
)


class PygBackend(SubgraphBackend):
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._model = _model_of(workload)
        self._sampler = workload.sampler
        self._description = {"torch_geometric": torch_geometric.__version__}
        self._optimisations: list[Optimisation] = []
        self._gpu_samplers = None
        if isinstance(workload.sampler, SamplerOnGpu):
            from rgat_bench.backends.pyg.gpu_sampling import GpuSamplers  # it needs Triton

            self._gpu_samplers = GpuSamplers(workload, _STREAMS)
        self._features: Mapping[str, FeatureTable | PlacedTable]
        if is_gpu(workload.device):
            self._features = placed = _place(workload)
            self._description["features"] = describe_placement(placed)
            self._optimisations = placement_of(placed)
            self._description["feature_dtype"] = workload.feature_dtype or workload.dtype
            threads = min(workload.threads, _MAX_GPU_THREADS)
            self.concurrency = _STREAMS + 1 if self._gpu_samplers else threads
        else:
            self._features = workload.stored_features()
            self.reads_features_in_place = True
        self._streams = Pool(
            BatchStream(workload.device, workload.stopwatch) for _ in range(_STREAMS)
        )
        is_local = workload.model.is_local
        self.keeps_calls_apart = is_local and type(self._sampler) is NeighbourSampler
        self._whole_pass = None
        if is_local and self._sampler.keeps_every_edge and not workload.model.reads_seeds:
            self._whole_pass = WholePass(workload, self._whole_graph_forward())

    def answer_batch(self, batch: Batch) -> Output:
        sampler = self._sampler
        if batch.is_pass and self._whole_pass:
            return self._whole_pass.logits(batch.ids)
        if batch.calls is None or sampler.disjoint or sampler.keeps_every_edge:
            return self._logits(Batch(batch.ids, times=batch.times))
        with self._workload.stopwatch("sample"):
            subgraph = sampler.sample(batch.ids, batch.calls)
        return self.infer(subgraph)

    def prefers_one_pass(self, ids: np.ndarray) -> bool:
        return self._whole_pass is not None and self._whole_pass.is_less_work(ids)

    def predict(self, seeds: np.ndarray) -> Tensor:
        return self._logits(Batch(seeds))

    def _logits(self, batch: Batch) -> Tensor:
        seeds = batch.ids
        if self._sampler.disjoint and not self._workload.model.is_local and len(seeds) > 1:
            alone = np.arange(len(seeds))[:, None]  # or they would mix
            return torch.cat([self._logits(batch.part(place)) for place in alone])
        if (logits := self._logits_if_they_fit(batch)) is not None:
            return logits
        size = len(seeds) // 2
        if size and self._whole_pass and self._workload.device == CPU:  # halves give the same
            halves = slice(size), slice(size, None)
            return torch.cat([self._logits(batch.part(half)) for half in halves])
        while size and self._logits_if_they_fit(batch.part(slice(size))) is None:
            size //= 2
        remedy = (
            f"--max-batchsize {max(1, size // _STREAMS)} would" if size else "nor does one sample"
        )
        memory = "GPU memory" if is_gpu(self._workload.device) else "--memory-limit"
        raise RunError(f"a batch of {len(seeds):,} does not fit in {memory}; {remedy}")

    def optimisations(self) -> list[Optimisation]:
        return self._optimisations

    def describe(self) -> dict[str, str]:
        return self._description

    def _whole_graph_forward(self) -> Callable[[PygBatch], Tensor]:
        """Has its own copy of the model and its own stream, since batches run beside it."""
        workload = self._workload
        features = self._features
        model = _model_of(workload)

        def forward(batch: PygBatch) -> Tensor:
            with (stream := BatchStream(workload.device, workload.stopwatch)).batch():
                return _run(model, features, workload, batch, stream)

        return forward

    def _logits_if_they_fit(self, asked: Batch) -> Tensor | None:
        seeds = asked.ids
        when = {} if asked.times is None else {"times": asked.times}  # only our sampler takes them
        is_limited = has_private_limit() and not is_gpu(self._workload.device)
        guard = Allocations(_require) if is_limited else nullcontext()
        with suppress(MemoryError if is_limited else torch.cuda.OutOfMemoryError), guard:
            if not self._gpu_samplers:
                with self._workload.stopwatch("sample"):
                    subgraph = self._sampler.sample(seeds, **when)
                return self.infer(subgraph)
            with (
                self._streams.take() as stream,
                self._gpu_samplers.take() as sample,
                stream.batch(),
            ):
                with stream.stage("sample"):
                    batch = sample(seeds)
                return self._run(batch, stream)
        return None

    def infer(self, subgraph: Subgraph) -> Tensor:
        with self._workload.stopwatch("sample"):
            batch = PygBatch.of(subgraph, self._sampler.seed_type, self._workload.device)
        with self._streams.take() as stream, stream.batch():
            return self._run(batch, stream)

    def _run(self, batch: PygBatch, stream: BatchStream) -> Tensor:
        return _run(self._model, self._features, self._workload, batch, stream)


class WholeGraphBackend(PygBackend):
    """Computes every node for each batch, since nothing may outlive one."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.concurrency = 1  # one whole graph at a time is enough
        self.keeps_calls_apart = True

    def answer_batch(self, batch: Batch) -> Tensor:
        return self._logits(batch)

    def _logits(self, asked: Batch) -> Tensor:
        nodes = {name: torch.arange(n) for name, n in self._sampler.graph.node_counts.items()}
        batch = PygBatch(asked.ids, nodes, {}, {}, {}, times=asked.times)
        with suppress(torch.cuda.OutOfMemoryError), self._streams.take() as stream, stream.batch():
            return self._run(batch, stream)
        raise InputError(
            f"the model must run on the whole graph, because {self._workload.model.plan_reason}, "
            f"and that does not fit in GPU memory; give --device cpu, or else {APPROXIMATE}"
        )


def create(workload: Workload) -> PygBackend:
    is_whole = isinstance(workload.model, WholeGraphPlan)
    return WholeGraphBackend(workload) if is_whole else PygBackend(workload)


_ON_GPU = replace(_ON_CPU, devices=[GPU], shards_features=False)
create.capabilities = _ON_CPU, _ON_GPU  # type: ignore[attr-defined]


@torch.inference_mode()
def _run(
    model: Callable[[PygBatch, RowsByType], Tensor],
    features: Mapping[str, FeatureTable | PlacedTable],
    workload: Workload,
    batch: PygBatch,
    stream: BatchStream,
) -> Tensor:
    with stream.stage("fetch"):
        batch = batch.to(workload.device)
        dtype = DTYPES[workload.dtype]
        x = {name: features[name].read(ids, dtype) for name, ids in batch.nodes.items()}
    with stream.stage("infer"):
        return model(batch, x)


def _require(size: int) -> None:
    if size > free_memory():
        raise MemoryError


def _model_of(workload: Workload) -> Callable[[PygBatch, RowsByType], Tensor]:
    model = workload.model
    dtype = DTYPES[workload.dtype]
    if isinstance(model, WholeGraphPlan):
        whole = model.prepared(workload.device, dtype)
        return lambda batch, x: whole.run(x, batch.seeds, batch.times)
    if isinstance(model, LoaderPlan):
        loaded = model.prepared(workload.device, dtype)
        return lambda batch, x: loaded.run(batch.subgraph, x)
    is_replaced = isinstance(model, NetworkPlan) and model.replaces_module
    if isinstance(model, SubgraphPlan) and not is_replaced:
        own = model.prepared(workload.device, dtype)
        return lambda b, x: own.run(b.seeds, b.nodes, x, b.edge_index, b.subgraph)
    network = model.frozen_network().map(lambda weights: weights.to(workload.device, dtype))
    return PygModel(network, workload.sampler.seed_type)


def _place(workload: Workload) -> dict[str, PlacedTable]:
    """Places the features, and leaves half of the GPU's memory for PyG's activations."""
    width = max(table.width for table in workload.features.values())
    dtype = DTYPES[workload.feature_dtype or workload.dtype]
    room = memory_budget(workload) // 2 - index_bytes(workload.sampler.graph)
    return place_features(
        workload, width, dtype, room // row_bytes(width, dtype), {}, keeps_balance=True
    )
