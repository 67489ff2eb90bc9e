"""Lists the engines (instruction sets to generate kernels for), and finds those this CPU has."""

import platform
from typing import NamedTuple

from numba.core.registry import cpu_target

from rgat_bench.graph.formats import FORMATS

CHUNK = 64
"""The kernels take rows this many values at a time, so every width is padded to a multiple."""
LINE = 64
"""The bytes in a cache line, and in a row of an AMX tile register."""
CPU_FORMATS = [name for name in FORMATS if name != "fp8"]
VALUE_BYTES = {name: kind.value_bytes for name, kind in FORMATS.items()} | {"int16": 2, "uint8": 1}


class Engine(NamedTuple):
    """Describes one way to multiply. It works on 32-bit words of one, two or four operands."""

    name: str
    dtype: str
    """The number format of the weights."""
    operand: str
    """The number format of a product's inputs. uint8 holds int8 values plus 128."""
    lanes: int
    """The number of 32-bit words in a vector register."""
    needs: frozenset[str] = frozenset()
    lowered: bool = False
    """Replaces the special instructions with plain code, so that any CPU can test the engine."""

    @property
    def is_amx(self) -> bool:
        return "amx-tile" in self.needs

    @property
    def hidden_format(self) -> str:
        """Gives the format of the rows between layers. It is never fp16, which could overflow."""
        return "fp32" if self.dtype == "fp16" else self.dtype

    @property
    def is_integer(self) -> bool:
        return "int" in self.operand

    @property
    def saturates_pairs(self) -> bool:
        """Without VNNI, each pair of byte products is first added in 16 bits, with saturation."""
        return self.operand == "uint8" and not self.needs & {"avx512vnni", "avxvnni"}

    @property
    def panel_columns(self) -> int:
        return 2 * self.lanes

    @property
    def block_rows(self) -> int:
        """With two accumulators for each row, a block fills the registers."""
        return 32 if self.is_amx else 12 if self.lanes == 16 else 6

    def arithmetic(self, row_format: str) -> str:
        """Returns the operand format in which rows of this format are scored and summed."""
        if row_format == "int8" and self.is_integer:
            return "uint8" if "avx512vnni" in self.needs else "int16"
        # On the Xeons that have AMX, bf16's vector dot product is slower than fp32's.
        return "bf16" if row_format == self.operand == "bf16" and not self.is_amx else "fp32"


_AVX2 = frozenset({"avx2", "fma"})
_AVX512 = frozenset({"avx512f", "avx512bw"})
_VNNI, _BF16 = _AVX512 | {"avx512vnni"}, _AVX512 | {"avx512bf16"}

ENGINES = (
    Engine("AMX", "int8", "int8", 16, _VNNI | {"amx-tile", "amx-int8"}),
    Engine("AMX", "bf16", "bf16", 16, _BF16 | {"amx-tile", "amx-bf16"}),
    Engine("AMX", "fp16", "fp16", 16, _AVX512 | {"amx-tile", "amx-fp16"}),
    Engine("AVX-512 VNNI", "int8", "uint8", 16, _VNNI),
    Engine("AVX-512 BF16", "bf16", "bf16", 16, _BF16),
    Engine("AVX-VNNI", "int8", "uint8", 8, _AVX2 | {"avxvnni"}),
    Engine("AVX-512", "int8", "uint8", 16, _AVX512),
    Engine("AVX2", "int8", "uint8", 8, _AVX2),
    *(Engine("AVX-512", dtype, "fp32", 16, _AVX512) for dtype in ("fp32", "bf16", "fp16")),
    *(Engine("AVX2", dtype, "fp32", 8, _AVX2) for dtype in ("fp32", "bf16", "fp16")),
    *(Engine("portable", dtype, "fp32", 8) for dtype in ("fp32", "bf16", "fp16", "int8")),
)
"""The fastest come first."""


def cpu_features() -> set[str]:
    """Lists the instruction sets that Numba compiles for, which NUMBA_CPU_FEATURES can narrow."""
    flags = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    return {flag[1:] for flag in flags if flag.startswith("+")}


def engines_for(dtype: str) -> list[Engine]:
    """Lists the engines that this CPU has the instructions for, fastest first."""
    features = cpu_features()
    return [engine for engine in ENGINES if engine.dtype == dtype and engine.needs <= features]


def fast_dtypes() -> list[str]:
    """Lists the number formats that this CPU has instructions for."""
    return [d for d in CPU_FORMATS if d == "fp32" or engines_for(d)[0].operand != "fp32"]


def cpu_formats() -> list[str]:
    """Lists the number formats that the kernels can read and multiply on this CPU."""
    converts_fp16 = (
        platform.machine().lower() not in ("x86_64", "amd64") or "f16c" in cpu_features()
    )
    return [name for name in CPU_FORMATS if name != "fp16" or converts_fp16]
