"""Chooses the fastest instruction set that works here, and runs one of its products alone."""

import ctypes
import os
import sys
from functools import cache

import numpy as np
import torch
from torch import Tensor

from rgat_bench.backends.fused.cpu.instruction_sets import InstructionSet, instruction_sets_for
from rgat_bench.backends.fused.cpu.kernels.compiling import arguments_of, invoke_from_python
from rgat_bench.backends.fused.cpu.kernels.products import multiply
from rgat_bench.backends.fused.cpu.memory import Arena
from rgat_bench.backends.fused.cpu.packing import RowLayout, pack_product
from rgat_bench.backends.fused.cpu.pointers import address_of
from rgat_bench.backends.widths import round_up
from rgat_bench.graph.features import DTYPES
from rgat_bench.records.progress import log

_ARCH_PRCTL = 158
_REQUEST_PERMISSION = 0x1023
_TILE_DATA = 18
_OPERANDS = DTYPES | {"uint8": torch.uint8}


def choose_instruction_set(dtype: str) -> InstructionSet:
    best, *others = instruction_sets_for(dtype)
    if best.has_tiles and (fault := _amx_fault(best)):
        log.warning("AMX is not used, because %s. %s is used instead.", fault, others[0].name)
        return others[0]
    return best


def _amx_fault(isa: InstructionSet) -> str | None:
    if not isa.lowered and (refusal := _request_amx()):
        return f"the operating system refused it ({refusal})"
    # These integers and their products' sums are exact in every number format.
    generator = torch.Generator().manual_seed(0)
    rows, weights = torch.randint(-127, 128, (2, isa.block_rows, 128), generator=generator)
    weights[:, 0] = 127  # so that int8's scales are one
    product = PlainProduct(isa, rows, weights.float())
    product.run()
    if not np.array_equal(product.sums, rows @ weights.T):
        return "it gave a wrong product in a test"
    return None


@cache
def _request_amx() -> str | None:
    """Asks Linux to let this process use the tile registers, and returns the reason if refused."""
    if sys.platform != "linux":
        return "only Linux is supported"
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))):
        return os.strerror(ctypes.get_errno())
    return None


class PlainProduct:
    """Each `run` adds `rows @ weights.T` to `sums`. The rows hold integers in int8's range."""

    def __init__(self, isa: InstructionSet, rows: Tensor, weights: Tensor) -> None:
        self._arena = Arena()
        layout = RowLayout.of_features("fp32", rows.shape[1])
        product = pack_product(isa, weights, 1, layout, self._arena)
        count = round_up(len(rows), isa.block_rows)
        operand = _OPERANDS[isa.operand]
        tile = torch.zeros(count, product.tile_stride // operand.itemsize, dtype=operand)
        tile[: len(rows), : layout.width] = layout.arranged(rows) + 128 * (operand == torch.uint8)
        sums = self._arena.array(np.float32, count, product.head_width)
        self.sums = sums[: len(rows), : len(weights)]
        store = self._arena.store
        sum_rows = store(torch.tensor([address_of(row) for row in sums]))
        self._kernel = product.kernel
        self._arguments = arguments_of(multiply)(
            tile=store(tile.view(torch.uint8)),
            tile_scales=store(torch.ones(count).float()),
            plane_rows=0,
            count=len(rows),
            panels=product.panels,
            heads=1,
            head_width=product.head_width,
            used_width=product.used_width,
            sums=sum_rows,
            next_rows=0,
            next_count=0,
            next_row_bytes=0,
        )

    def run(self) -> None:
        invoke_from_python(self._kernel, self._arguments)
