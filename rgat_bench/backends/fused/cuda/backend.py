"""Places the graph and features, and hands each batch to a free pipeline."""

import numpy as np
import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from rgat_bench.backends.base import Backend, Workload
from rgat_bench.backends.fused.cuda.buffers import Buffers
from rgat_bench.backends.fused.cuda.layers import MIN_TILE, Layers
from rgat_bench.backends.fused.cuda.memory import PIPELINES, Planner
from rgat_bench.backends.fused.cuda.pipeline import Pipeline
from rgat_bench.backends.fused.cuda.sampler import GpuSampler
from rgat_bench.backends.placement import describe_placement, place_features
from rgat_bench.backends.streams import BatchStream, Pool, pinned
from rgat_bench.graph.features import DTYPES


class FusedCudaBackend(Backend):
    """Under TRITON_INTERPRET=1 the same code runs on a workload whose device is the CPU."""

    concurrency = PIPELINES

    def __init__(self, workload: Workload) -> None:
        device = workload.device
        workload.sampler.graph.require_sound()
        planner = Planner(workload)
        plan, model, dtype = planner.plan(), planner.model, planner.dtype
        graph = {
            relation: (
                _place(offsets, device, plan.graph_on_gpu),
                _place(sources, device, plan.graph_on_gpu),
            )
            for relation, (offsets, sources) in workload.sampler.graph.adjacency.items()
        }
        all_spare = {name: PIPELINES * count for name, count in plan.spare_rows.items()}
        tables = place_features(
            workload,
            planner.feature_width,
            DTYPES[planner.feature_dtype],
            plan.hot_rows,
            all_spare,
        )
        steps = planner.steps(plan.capacity, plan.trial, device)
        self._class_count = len(model.classifier)
        padding = -self._class_count % MIN_TILE  # cuBLAS is slow on odd sizes
        classifier = (
            pad(model.classifier, (0, 0, 0, padding)).to(device, dtype),
            pad(model.classifier_bias, (0, padding)).to(device, dtype),
        )
        pipelines = []
        for number in range(PIPELINES):
            buffers = Buffers(device)
            sampler = GpuSampler(workload.sampler, graph, plan.capacity, buffers)
            spare_rows = {
                name: range(start := table.hot_count + number * count, start + count)
                for name, count in plan.spare_rows.items()
                if (table := tables[name]).places is not None
            }
            stream, layers = (
                BatchStream(device, workload.stopwatch),
                Layers(steps, sampler, dtype, buffers),
            )
            pipelines.append(Pipeline(stream, sampler, layers, classifier, tables, spare_rows))
        self._pipelines = Pool(pipelines)
        aggregated = sum(len(step.aggregated_first) for step in steps)
        projected = sum(len(step.projected_first) for step in steps)
        self._description = {
            "triton": triton.__version__,
            "feature_dtype": planner.feature_dtype,
            "features": describe_placement(tables),
            "graph": "on the GPU" if plan.graph_on_gpu else "in pinned host memory",
            "orders": f"{aggregated} convolutions aggregate first and {projected} project first",
        }

    def predict(self, seeds: np.ndarray) -> Tensor:
        with self._pipelines.take() as pipeline:
            logits = pipeline.logits(seeds)
        if logits is None:  # one seed always fits
            return torch.cat([self.predict(half) for half in np.array_split(seeds, 2)])
        return logits[:, : self._class_count]

    def describe(self) -> dict[str, str]:
        return self._description


def _place(array: np.ndarray, device: str, on_gpu: bool) -> Tensor:
    """The GPU reads pinned host memory in place."""
    array = array if len(array) else np.zeros(1, array.dtype)  # an empty tensor has no address
    return torch.from_numpy(array).to(device) if on_gpu else pinned(array, device)
