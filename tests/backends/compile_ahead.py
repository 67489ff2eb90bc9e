"""Compiles every launch that `fused` makes on CUDA, for a GPU that need not be present.

Run as `python compile_ahead.py CAPABILITY`; prints each kernel's name and its shared memory.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from rgat_bench import Workload
from rgat_bench.backends.fused.cuda import memory as layout
from rgat_bench.backends.fused.cuda.backend import FusedCudaBackend
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.topology import Graph, Relation, compress
from rgat_bench.models.base import Shape
from rgat_bench.sampling.sampler import NeighbourSampler
from tests.support import model_for

FORMATS = [("fp32", "fp32"), ("fp16", "fp16"), ("bf16", "bf16"), ("fp16", "int8"), ("fp16", "fp8")]


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    run, shared = triton.JITFunction.run, {}

    def compile_only(kernel, *arguments, grid, warmup, **options):
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
        assert compiled.asm["cubin"]
        shared[compiled.name] = max(shared.get(compiled.name, 0), compiled.metadata.shared)

    triton.JITFunction.run = compile_only
    graph = Graph(
        {"a": 4},
        {Relation("a", "cites", "a"): compress([np.indices((8, 4)).reshape(2, -1) % 4], 4)},
    )
    for dtype, feature_dtype in FORMATS:
        for projects_first in (True, False):
            layout.projects_first = lambda *_, answer=projects_first, **__: answer
            workload = Workload(
                sampler=NeighbourSampler(graph, "a", (15,), disjoint=projects_first),
                features={"a": FeatureTable(torch.zeros(4, 1024))},
                model=model_for(graph, Shape(1024, 2983, 512, 4, 1)),
                dtype=dtype,
                feature_dtype=feature_dtype,
                max_batchsize=4,
            )
            FusedCudaBackend(workload).predict(np.arange(4))
    print(json.dumps(shared))


if __name__ == "__main__":
    main(int(sys.argv[1]))
