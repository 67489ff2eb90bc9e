"""Runs the layers over a sampled subgraph. The gathered input matrix never exists."""

from dataclasses import replace

import numba
import numpy as np
import torch
from torch.nn.functional import linear

from rgat_bench.backends.base import SubgraphBackend, Workload
from rgat_bench.backends.folded import fold, round_up, widened
from rgat_bench.backends.fused_cpu.products import can_convert_fp16, fast_dtypes, projection_for
from rgat_bench.backends.fused_cpu.rows import Rows
from rgat_bench.backends.fused_cpu.simd import LANES, as_array
from rgat_bench.backends.fused_cpu.update import Update
from rgat_bench.backends.fused_cpu.workspace import Workspace
from rgat_bench.datasets.features import FeatureTable, dtype_name
from rgat_bench.datasets.graph import Adjacency
from rgat_bench.errors import InputError
from rgat_bench.progress import log
from rgat_bench.sampling.subgraph import Subgraph

_NO_SCALES = np.empty(0, np.float32)


class FusedCpuBackend(SubgraphBackend):
    def __init__(self, workload: Workload) -> None:
        stored = dtype_name(workload.features[workload.sampler.seed_type].rows.dtype)
        self._feature_dtype = workload.feature_dtype or stored
        _check(replace(workload, feature_dtype=self._feature_dtype))
        self._workload = workload
        model = workload.rgat("fused")
        shape = model.shape
        self._features = {
            name: _stored_rows(table) for name, table in workload.stored_features().items()
        }
        widths = round_up(shape.features, LANES), round_up(shape.hidden // shape.heads, LANES)
        self.reads_in_place = widths[0] == shape.features
        folded = fold(model, workload.sampler.graph, *widths)
        self._workspace = Workspace(workload.threads)
        self._layers = [
            {name: Update(layer, name, workload, self._workspace) for name in layer.biases}
            for layer in folded.layers
        ]
        self._hidden = folded.hidden
        self._classifier = folded.classifier, folded.classifier_bias
        self._compile()

    def predict(self, seeds: np.ndarray) -> torch.Tensor:
        with self._workload.stopwatch("sample"):
            subgraph = self._workload.sampler.sample(seeds)
        return self.infer(subgraph)

    def infer(self, subgraph: Subgraph) -> torch.Tensor:
        sampler, stopwatch = self._workload.sampler, self._workload.stopwatch
        numba.set_num_threads(self._workload.threads)  # holds for the calling thread only
        for name, table in self._workload.features.items():
            if table.request_rows:
                with stopwatch("fetch"):
                    table.request_rows(subgraph.nodes[name])
        h = {name: Rows(*self._features[name], ids) for name, ids in subgraph.nodes.items()}
        for layer in range(len(self._layers)):
            h = self._layer(layer, h, subgraph)
        with stopwatch("project"):
            return linear(torch.from_numpy(h[sampler.seed_type].rows), *self._classifier)

    def describe(self) -> dict[str, str]:
        engine = projection_for(self._workload.dtype).engine
        return {"products": engine, "feature_dtype": self._feature_dtype}

    def _compile(self) -> None:
        """Takes both orders now, so that no timed batch is the first to need a kernel."""
        out, ids = np.zeros((2, self._hidden), np.float32), np.zeros(2, np.int64)
        features = Rows(*self._features[self._workload.sampler.seed_type], ids)
        inputs = features, Rows(out.copy(), _NO_SCALES, ids)
        for updates, rows in zip(self._layers, inputs, strict=False):
            update = updates[self._workload.sampler.seed_type]
            for offsets in ([0, 2, 2], [0, 1, 2]):
                edges = Adjacency(np.array(offsets), np.zeros(2, np.int32))
                h = dict.fromkeys(self._features, rows)
                update.write(out, h, dict.fromkeys(update.convolutions, edges), activate=True)

    def _layer(self, layer: int, h: dict[str, Rows], subgraph: Subgraph) -> dict[str, Rows]:
        hops = len(self._layers) - 1 - layer
        edges = {relation: subgraph.edges_within(relation, hops) for relation in subgraph.edges}
        result = {}
        for node_type, update in self._layers[layer].items():
            count = subgraph.reached[node_type][hops]
            out = self._workspace.matrix((layer % 2, node_type), count, self._hidden)
            if count:
                update.write(out, h, edges, activate=hops > 0)
            result[node_type] = Rows(out, _NO_SCALES, np.arange(count))
        return result


def _check(workload: Workload) -> None:
    formats = ["fp32", "bf16", "int8", *(["fp16"] if can_convert_fp16() else [])]
    workload.require("fused", dtype=formats, feature_dtype=formats)
    if workload.threads > (most := numba.config.NUMBA_NUM_THREADS):
        raise InputError(f"--threads {workload.threads} is more than the {most} cores available")
    if workload.dtype not in (fast := fast_dtypes()):
        log.warning(
            "This CPU has no fast path for %s products; --dtype %s will be faster.",
            workload.dtype,
            " or ".join(reversed(fast)),
        )


def _stored_rows(table: FeatureTable) -> tuple[np.ndarray, np.ndarray]:
    """Rows and scales. Rows of a whole number of vectors stay where they lie."""
    rows = widened(table.rows, round_up(table.width, LANES))
    return as_array(rows), _NO_SCALES if table.scales is None else table.scales.numpy()
