"""The fixed-shape model on plain torch."""

import torch
from torch import Tensor

from rgat_bench.backends.base import Choices, Workload
from rgat_bench.backends.fixed.packed import PACK_SEEDS, PackedBackend, lay_out
from rgat_bench.backends.fixed.padded_rgat import PaddedRGAT
from rgat_bench.graph.features import DTYPES


def check(choices: Choices) -> None:
    choices.require("static", device=["cpu", "cuda"], dtype=["fp32", "fp16", "bf16"])


class StaticBackend(PackedBackend):
    def __init__(self, workload: Workload) -> None:
        check(workload)
        options, dtype, on_gpu = workload.options, DTYPES[workload.dtype], workload.device == "cuda"
        budget, layout = lay_out(workload, "static", options.get("pack_seeds", PACK_SEEDS))
        inputs = [
            torch.zeros(size, dtype=kind, pin_memory=on_gpu) for size, kind in layout.inputs(dtype)
        ]
        super().__init__(workload, budget, layout, [inputs])
        model = PaddedRGAT(layout.plan()).to(workload.device, dtype).eval()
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
