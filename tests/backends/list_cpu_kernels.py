"""Compiles the kernels for the CPU that Numba is told of, and lists each engine's instructions."""

import re

from rgat_bench.backends.fused.cpu.engines import engines_for
from rgat_bench.backends.fused.cpu.kernels import attention, products, sums
from rgat_bench.backends.fused.cpu.kernels.compiling import compile_kernel

for engine in [*engines_for("int8")[:3], *engines_for("bf16")[:2]]:
    kernels = [
        compile_kernel(products.multiply, engine, 1088),
        compile_kernel(attention.score, engine, engine.dtype),
        compile_kernel(sums.mix, engine, engine.dtype, attention.QUAD),
    ]
    assembly = "".join(kernel._library.get_asm_str() for kernel in kernels)
    names = set(re.findall(r"^\t(?:\{vex\}\s+)?([a-z]\w+)", assembly, re.M))
    print(f"{engine.name} {engine.dtype}:", *sorted(names))
