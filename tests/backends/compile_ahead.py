"""Compiles every launch that `fused` makes on CUDA, for a GPU that need not be present.

Run as `python compile_ahead.py CAPABILITY`; prints each kernel's name, its shared memory, and the
formats that it multiplies on tensor cores. With `all` after that, it compiles every tiling. It
fails if a product may still be reading registers when they are filled again.
"""

import json
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from rgat_bench import Workload
from rgat_bench.backends.fused.cuda import layers, memory, tilings
from rgat_bench.backends.fused.cuda.backend import FusedCudaBackend
from rgat_bench.backends.peers import Member, MemberWorkload
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.topology import Graph, Relation, compress
from rgat_bench.models.base import Shape
from rgat_bench.sampling.sampler import NeighbourSampler
from tests.support import model_for

FORMATS = [(name, name) for name in ("fp32", "fp16", "bf16", "int8")]
FORMATS += [("fp16", "int8"), ("fp16", "fp8")]
WAYS = "project first", layers.TWO_KERNELS, layers.ONE_KERNEL
EVERY_TILING = "all" in sys.argv


class EachOf:
    """Stands in for Triton's autotuner, which would have to time the tilings."""

    def __init__(self, kernel, tilings):
        self.kernel, self.tilings = kernel, tilings if EVERY_TILING else tilings[:1]

    def __getitem__(self, grid):
        def launch(*arguments, **named):
            for tiling in self.tilings:
                self.kernel[grid](*arguments, **named, **tiling.all_kwargs())

        return launch


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    run, found = triton.JITFunction.run, {}

    def compile_only(kernel, *arguments, grid, warmup, **options):
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
        assert compiled.asm["cubin"]
        facts = found.setdefault(compiled.name, {"shared": 0, "tensor cores": []})
        facts["shared"] = max(facts["shared"], compiled.metadata.shared)
        if re.search(r"wgmma\.mma_async\S+ \{[^}]*\}, \{", compiled.asm["ptx"]):
            pending = re.findall(r"wgmma\.wait_group\S+\s+(\d+)", compiled.asm["ptx"])
            assert set(pending) == {"0"}, f"{compiled.name} leaves a product in flight"
        products = re.findall(r"mma\S+\.[fs]32\.(\w+)\.\1", compiled.asm["ptx"])
        facts["tensor cores"] = sorted({*facts["tensor cores"], *products})

    triton.JITFunction.run = compile_only
    tilings.autotuned = EachOf
    for number, (dtype, feature_dtype) in enumerate(
        FORMATS + [("fp8", "fp8")] * (capability >= 89)
    ):
        # The way of one kernel also compiles the other way that aggregates first.
        for way in WAYS if EVERY_TILING or number % 3 == 0 else WAYS[2:]:
            answer("rgat", way, dtype, feature_dtype)
    answer("rgat", WAYS[0], "bf16", "fp32")  # rows that are converted to a narrower type
    for model, way in zip(("sage", "gcn", "sage"), WAYS, strict=True):
        answer(model, way, "int8", "int8", is_sharded=True)
    print(json.dumps(found))


def answer(model_name, way, dtype, feature_dtype, is_sharded=False):
    edges = compress([np.indices((8, 4)).reshape(2, -1) % 4], 4)
    graph = Graph({"a": 4}, {Relation("a", "cites", "a"): edges})
    memory.projects_first = lambda *_: way == WAYS[0]
    tilings.fastest = lambda *_: way
    workload = Workload(
        sampler=NeighbourSampler(graph, "a", (15,), disjoint=way == WAYS[0]),
        features={"a": FeatureTable(torch.zeros(4, 1024))},
        model=model_for(graph, Shape(1024, 2983, 512, 4, 1), model_name),
        dtype=dtype,
        feature_dtype=feature_dtype,
        max_batchsize=4,
        options={"autotune": way == layers.ONE_KERNEL or EVERY_TILING},
    )
    with TemporaryDirectory() as folder:
        if is_sharded:
            workload = MemberWorkload(**vars(workload), member=Member(0, 1, Path(folder, "m"), 0))
        FusedCudaBackend(workload).predict(np.arange(4))


if __name__ == "__main__":
    main(int(sys.argv[1]))
