"""Places the graph and features, and hands each batch to a free pipeline."""

import numpy as np
import torch
import triton
from torch import Tensor

from rgat_bench.backends.base import FOLDED_ATTENTION, Backend, Workload
from rgat_bench.backends.fused.cuda.buffers import Buffers, trial_seeds
from rgat_bench.backends.fused.cuda.features import ResidentTables
from rgat_bench.backends.fused.cuda.graphs import place_graph
from rgat_bench.backends.fused.cuda.launches import Launcher
from rgat_bench.backends.fused.cuda.layers import ONE_KERNEL, Layers
from rgat_bench.backends.fused.cuda.memory import PIPELINES, Planner
from rgat_bench.backends.fused.cuda.pipeline import Pipeline
from rgat_bench.backends.fused.cuda.sampler import GpuSampler
from rgat_bench.backends.fused.cuda.shards import Shards
from rgat_bench.backends.peers import MemberWorkload, Peers
from rgat_bench.backends.streams import BatchStream, Pool
from rgat_bench.graph.features import DTYPES
from rgat_bench.graph.formats import FLOAT_FORMATS
from rgat_bench.records.results import Optimisation


class FusedCudaBackend(Backend):
    """Under TRITON_INTERPRET=1 the same code runs on a workload whose device is the CPU."""

    concurrency = PIPELINES

    def __init__(self, workload: Workload) -> None:
        device, sampler = workload.device, workload.sampler
        sampler.graph.require_sound()
        peers = Peers(workload.member, device) if isinstance(workload, MemberWorkload) else None
        planner = Planner(workload, peers)
        plan = planner.plan()
        network = planner.network
        graph = place_graph(sampler.graph, device, plan.graph_on_gpu, peers)
        rows = planner.feature_width, DTYPES[planner.feature_dtype], plan.resident_rows
        tables = (
            Shards(workload, peers, *rows)
            if peers
            else ResidentTables(workload, *rows, plan.spare_rows, PIPELINES)
        )
        updates = planner.updates(plan.capacity, plan.trial, device)
        classifier = network.classifier(sampler.seed_type, device)
        pipelines: list[Pipeline] = []
        for number in range(PIPELINES):
            buffers = Buffers(device)
            gpu_sampler = GpuSampler(sampler, graph, plan.capacity, buffers)
            features = tables.for_pipeline(number, gpu_sampler, buffers)
            if plan.shares_scratch and pipelines:
                layers = pipelines[0].layers.sharing_scratch(gpu_sampler)
            else:
                launcher = Launcher(buffers, planner.autotune)
                layers = Layers(updates, gpu_sampler, network.formats, launcher)
            stream = BatchStream(device, workload.stopwatch)  # it waits for all of the above
            pipelines.append(Pipeline(stream, gpu_sampler, features, layers, classifier))
            if planner.autotune and not number:  # the others find its choices kept
                pipelines[0].tune(trial_seeds(sampler, workload.max_batchsize))
            pipelines[-1].record()
        self._pipelines = Pool(pipelines)
        self._optimisations = [FOLDED_ATTENTION, *tables.optimisations()]
        if workload.dtype not in FLOAT_FORMATS:
            self._optimisations.append(_eight_bit_products(workload.dtype))
        aggregated = sum(len(update.aggregated_first) for update in updates)
        projected = sum(len(update.projected_first) for update in updates)
        self._description = {
            "triton": triton.__version__,
            "feature_dtype": planner.feature_dtype,
            **tables.describe(),
            "graph": "on the GPU" if plan.graph_on_gpu else "in pinned host memory",
            "orders": f"{aggregated} convolutions aggregate first and {projected} project first",
        }
        if plan.shares_scratch:
            self._description["scratch"] = "one batch at a time computes its layers, to save memory"
        if planner.autotune:
            fused = list(pipelines[0].layers.ways.values()).count(ONE_KERNEL)
            self._description["tuned"] = f"{fused} convolutions aggregate and project in one kernel"

    def predict(self, seeds: np.ndarray) -> Tensor:
        with self._pipelines.take() as pipeline:
            logits = pipeline.logits(seeds)
        if logits is not None:
            return logits
        halves = [self.predict(half) for half in np.array_split(seeds, 2)]  # one seed always fits
        logits = torch.cat(halves)
        if logits.is_cuda:  # once the halves are freed, their own streams may reuse them
            torch.cuda.current_stream().synchronize()
        return logits

    def optimisations(self) -> list[Optimisation]:
        return self._optimisations

    def describe(self) -> dict[str, str]:
        return self._description


def _eight_bit_products(dtype: str) -> Optimisation:
    text = (
        f"The first layer's weights are quantised to symmetric {dtype} with a scale for each "
        "output, from their own range, and its sums of neighbours as they are computed. All other "
        "weights are cast to bf16."
    )
    return Optimisation(title="8-bit products", description=text, kind="weights")
