"""Runs the fixed-shape model in plain torch."""

from typing import Literal

import torch
from torch import Tensor

from rgat_bench.backends.base import Workload
from rgat_bench.backends.capabilities import Capabilities
from rgat_bench.backends.fixed.inputs import can_fold
from rgat_bench.backends.fixed.packed import PACK_SEEDS, PackedBackend, PackOptions, lay_out
from rgat_bench.backends.fixed.padded_rgat import PaddedRGAT
from rgat_bench.graph.features import DTYPES
from rgat_bench.graph.formats import FEATURE_FORMATS, FLOAT_FORMATS
from rgat_bench.host.devices import CPU, GPU, is_gpu
from rgat_bench.options.settings import option


class StaticOptions(PackOptions):
    compile: Literal["on", "off"] | None = option(None, "use torch.compile (default: on cuda)")


class StaticBackend(PackedBackend):
    capabilities = Capabilities(
        devices=[CPU, GPU],
        dtypes=FLOAT_FORMATS,
        feature_dtypes=FEATURE_FORMATS,
        options=StaticOptions,
        needs_network=True,
        runs_network=can_fold,
    )

    def __init__(self, workload: Workload) -> None:
        options = workload.options
        dtype = DTYPES[workload.dtype]
        on_gpu = is_gpu(workload.device)
        budget, padded_inputs = lay_out(workload, options.get("pack_seeds") or PACK_SEEDS)
        inputs = [
            torch.zeros(size, dtype=kind, pin_memory=on_gpu)
            for size, kind in padded_inputs.inputs(dtype)
        ]
        super().__init__(workload, budget, padded_inputs, [inputs])
        model = PaddedRGAT(padded_inputs.plan()).to(workload.device, dtype).eval()
        self._is_compiled = {"on": True, "off": False}.get(options.get("compile", ""), on_gpu)
        self._model = (
            torch.compile(model, fullgraph=True, dynamic=False) if self._is_compiled else model
        )

    @torch.no_grad()
    def compute(self) -> Tensor:
        inputs = (tensor.to(self._workload.device, non_blocking=True) for tensor in self._slots[0])
        return self._model(*inputs).cpu()

    def describe(self) -> dict[str, str]:
        return super().describe() | {"compiled": "yes" if self._is_compiled else "no"}
