"""Compiles the kernels for the CPU that Numba is told of, and lists their instructions."""

import re

from rgat_bench.backends.fused.cpu.instruction_sets import instruction_sets_for
from rgat_bench.backends.fused.cpu.kernels import attention, compiling, products, sums
from rgat_bench.backends.fused.cpu.kernels.compiling import compile_kernel

compiling.with_cache = lambda compiler, *_: compiler  # a cached kernel has no assembly

for isa in [*instruction_sets_for("int8")[:3], *instruction_sets_for("bf16")[:2]]:
    kernels = [
        compile_kernel(products.multiply, isa, 1088),
        compile_kernel(attention.score, isa, isa.dtype),
        compile_kernel(sums.mix, isa, isa.dtype, attention.HEAD_GROUP, 1),
    ]
    assembly = "".join(kernel._library.get_asm_str() for kernel in kernels)
    names = set(re.findall(r"^\t(?:\{vex\}\s+)?([a-z]\w+)", assembly, re.M))
    print(f"{isa.name} {isa.dtype}:", *sorted(names))
