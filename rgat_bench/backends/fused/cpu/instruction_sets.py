"""Describes each instruction set that kernels are generated for, and finds those this CPU has."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from numba.core.registry import cpu_target

from rgat_bench.graph.formats import FORMATS
from rgat_bench.host.arm import arm_features

CHUNK = 64
"""The kernels take rows this many values at a time, so every width is padded to a multiple."""
LINE = 64
"""The bytes in a cache line, and in a row of an AMX tile register."""
MIN_HEAD_BYTES = 32
"""A head's sums are at least one panel of the narrowest vectors."""
CPU_FORMATS = [name for name in FORMATS if name != "fp8"]
VALUE_BYTES = {name: kind.value_bytes for name, kind in FORMATS.items()} | {"int16": 2, "uint8": 1}


@dataclass(frozen=True)
class InstructionSet:
    """Multiplies 32-bit words of one, two or four operands. This base leaves all to LLVM."""

    dtype: str
    """The number format of the weights."""
    operand: str = "fp32"
    """The number format of a product's inputs. uint8 holds int8 values plus 128."""
    lowered: bool = False
    """Replaces the special instructions with plain code, so that any CPU can test them."""

    name: ClassVar[str] = "portable"
    lanes: ClassVar[int] = 8
    """The number of 32-bit words in a vector register."""
    registers: ClassVar[int] = 16
    block_rows: ClassVar[int] = 6
    """With two accumulators for each row, a block of a product fills the registers."""
    features: ClassVar[frozenset[str]] = frozenset()
    intrinsics: ClassVar[Mapping[str, str]] = {}
    """Gives LLVM's name for each instruction in `kernels/instructions.py`."""
    has_tiles: ClassVar[bool] = False
    is_arm: ClassVar[bool] = False

    @property
    def needs(self) -> frozenset[str]:
        return self.features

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
        return self.operand == "uint8" and "dot_bytes" not in self.intrinsics

    @property
    def panel_columns(self) -> int:
        return 2 * self.lanes

    @property
    def summed_columns(self) -> int:
        """The sums of this many columns, for four heads, take half of the registers."""
        return self.lanes * self.registers // 8

    @property
    def products_per_cycle(self) -> int:
        """Estimates the rate of a matrix product, for a core that has two vector units."""
        vectors = 4 if self.has_tiles else 0.5 if self.saturates_pairs else 1
        return int(vectors * 8 * self.lanes // VALUE_BYTES[self.operand])

    def arithmetic(self, row_format: str) -> str:
        """Returns the operand format in which rows of this format are scored and summed."""
        return "int16" if row_format == "int8" and self.is_integer else "fp32"


class Avx2(InstructionSet):
    name = "AVX2"
    features = frozenset({"avx2", "fma"})
    intrinsics: ClassVar[Mapping[str, str]] = {
        "add_word_pairs": "avx2.pmadd.wd",
        "add_byte_pairs": "avx2.pmadd.ub.sw",
        "narrow_to_16": "avx2.packssdw",
        "narrow_to_8": "avx2.packsswb",
        "times_fraction": "avx2.pmul.hr.sw",
    }


class AvxVnni(Avx2):
    name = "AVX-VNNI"
    features = Avx2.features | {"avxvnni"}
    intrinsics: ClassVar[Mapping[str, str]] = {
        **Avx2.intrinsics,
        "dot_bytes": "avx512.vpdpbusd.256",
    }


class Avx512(InstructionSet):
    name = "AVX-512"
    features = frozenset({"avx512f", "avx512bw"})
    lanes = 16
    registers = 32
    block_rows = 12
    intrinsics: ClassVar[Mapping[str, str]] = {
        "add_word_pairs": "avx512.pmaddw.d.512",
        "add_byte_pairs": "avx512.pmaddubs.w.512",
        "narrow_to_16": "avx512.packssdw.512",
        "narrow_to_8": "avx512.packsswb.512",
        "times_fraction": "avx512.pmul.hr.sw.512",
    }


class Avx512Vnni(Avx512):
    name = "AVX-512 VNNI"
    features = Avx512.features | {"avx512vnni"}
    intrinsics: ClassVar[Mapping[str, str]] = {
        **Avx512.intrinsics,
        "dot_bytes": "avx512.vpdpbusd.512",
    }

    def arithmetic(self, row_format: str) -> str:
        return "uint8" if row_format == "int8" and self.is_integer else "fp32"


class Avx512Bf16(Avx512):
    name = "AVX-512 BF16"
    features = Avx512.features | {"avx512bf16"}

    def arithmetic(self, row_format: str) -> str:
        return "bf16" if row_format == "bf16" else "fp32"


class Amx(Avx512Vnni):
    """It scores and sums bf16 rows in fp32, since these Xeons' bf16 vectors are slower."""

    name = "AMX"
    block_rows = 32
    has_tiles = True

    @property
    def needs(self) -> frozenset[str]:
        vectors = {"int8": Avx512Vnni, "bf16": Avx512Bf16, "fp16": Avx512}[self.dtype]
        return vectors.features | {"amx-tile", f"amx-{self.dtype}"}


class Neon(InstructionSet):
    name = "NEON"
    features = frozenset({"neon"})
    lanes = 4
    registers = 32
    block_rows = 9  # four words of weights take eight more registers
    is_arm = True

    def arithmetic(self, row_format: str) -> str:
        return "fp32"


class NeonDot(Neon):
    """It multiplies only signed bytes by signed ones, and an edge's weight needs all eight bits."""

    name = "NEON DotProd"
    features = Neon.features | {"dotprod"}


class NeonI8mm(NeonDot):
    name = "NEON I8MM"
    features = NeonDot.features | {"i8mm"}

    def arithmetic(self, row_format: str) -> str:
        return "uint8" if row_format == "int8" else "fp32"


class NeonBf16(Neon):
    name = "NEON BF16"
    features = Neon.features | {"bf16"}

    def arithmetic(self, row_format: str) -> str:
        return "bf16" if row_format == "bf16" else "fp32"


INSTRUCTION_SETS = (
    *(Amx(dtype, dtype) for dtype in ("int8", "bf16", "fp16")),
    Avx512Bf16("bf16", "bf16"),
    *(kind("int8", "uint8") for kind in (Avx512Vnni, AvxVnni, Avx512, Avx2)),
    *(kind(dtype) for kind in (Avx512, Avx2) for dtype in ("fp32", "bf16", "fp16")),
    *(kind("int8", "int8") for kind in (NeonI8mm, NeonDot)),
    NeonBf16("bf16", "bf16"),
    *(Neon(dtype) for dtype in CPU_FORMATS),
    *(InstructionSet(dtype) for dtype in CPU_FORMATS),
)
"""The fastest come first."""


def cpu_features() -> set[str]:
    """Lists the CPU's features that Numba compiles for, or on Arm those that it has.

    NUMBA_CPU_FEATURES can narrow the first.
    """
    if features := arm_features():
        return features
    flags = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    return {flag[1:] for flag in flags if flag.startswith("+")}


def instruction_sets_for(dtype: str) -> list[InstructionSet]:
    """Lists the instruction sets that this CPU has the instructions for, fastest first."""
    features = cpu_features()
    return [isa for isa in INSTRUCTION_SETS if isa.dtype == dtype and isa.needs <= features]


def fast_dtypes() -> list[str]:
    """Lists the number formats that this CPU has instructions for."""
    return [d for d in CPU_FORMATS if d == "fp32" or instruction_sets_for(d)[0].operand != "fp32"]


def cpu_formats() -> list[str]:
    """Lists the number formats that the kernels can read and multiply on this CPU."""
    converts_fp16 = (
        platform.machine().lower() not in ("x86_64", "amd64") or "f16c" in cpu_features()
    )
    return [name for name in CPU_FORMATS if name != "fp16" or converts_fp16]
