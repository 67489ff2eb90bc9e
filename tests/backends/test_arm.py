"""Reads the assembly of Arm's kernels, which any CPU can compile. `make test-arm` runs them."""

import ctypes
import platform
import re
import sys
from types import SimpleNamespace

import pytest
from llvmlite import binding, ir

from rgat_bench.backends.fused.cpu import instruction_sets
from rgat_bench.backends.fused.cpu.instruction_sets import INSTRUCTION_SETS, fast_dtypes
from rgat_bench.backends.fused.cpu.kernels import attention, products, sums
from rgat_bench.backends.fused.cpu.kernels.compiling import write_function
from rgat_bench.backends.fused.cpu.selection import choose_instruction_set
from rgat_bench.host import arm

ARM = [isa for isa in INSTRUCTION_SETS if isa.is_arm and isa.dtype != "fp16"]
PRODUCTS = {"fp32": "fmla", "int8": "sdot", "uint8": "usdot", "bf16": "bfdot"}
TRIPLE = "aarch64-unknown-linux-gnu"


def assembly(cpu, *kernel):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module = ir.Module()
    module.triple = TRIPLE
    write_function(module, *kernel).linkage = ""
    machine = binding.Target.from_triple(TRIPLE).create_target_machine(cpu, opt=3)
    parsed = binding.parse_assembly(str(module))
    builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
    builder.getModulePassManager().run(parsed, builder)
    return machine.emit_assembly(parsed)


def inner_loops(text):
    """Those are the blocks that end by branching to their own start."""
    blocks = re.findall(r"^(\.LBB\w+):(.*?)(?=^\.L)", text, re.M | re.S)
    return [found[0] for label, body in blocks if (found := re.search(rf"(?s).*\s{label}\n", body))]


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["generic", "neoverse-v1", "apple-m1"])
@pytest.mark.parametrize("isa", ARM, ids=lambda isa: f"{isa.name} {isa.dtype}")
def test_the_inner_loops_have_their_instruction_and_keep_every_vector_in_a_register(isa, cpu):
    arithmetic = isa.arithmetic(isa.dtype)
    kernels = {
        (products.multiply, isa, 1088): isa.operand,
        (attention.score, isa, isa.dtype): arithmetic,
        (sums.mix, isa, isa.dtype, attention.HEAD_GROUP, 1): arithmetic,
        (sums.mix, isa, isa.dtype, 1, sums.pieces_at_once(isa, 1024)): arithmetic,
    }
    for kernel, operand in kernels.items():
        loops = inner_loops(assembly(cpu, *kernel))
        multiplying = [loop for loop in loops if f"\t{PRODUCTS[operand]}\t" in loop]
        assert multiplying, kernel
        for loop in multiplying:
            assert not re.findall(r"\t(?:ld|st)\w+\t[qd]\d+.*\[sp", loop), (kernel, loop)


@pytest.mark.parametrize(
    ("words", "int8", "fast"),
    [
        ({16: 0xFF, 26: 0}, "NEON", ["fp32"]),
        ({16: 0x10119FFF, 26: 0}, "NEON DotProd", ["fp32", "int8"]),
        ({16: 0xDFFFFFFF, 26: 0x1F201}, "NEON I8MM", ["fp32", "bf16", "int8"]),
    ],
    ids=["Graviton", "Graviton2", "Graviton3"],
)
def test_linuxs_bits_choose_the_instruction_set(monkeypatch, words, int8, fast):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(getauxval=words.get))
    monkeypatch.setattr(instruction_sets, "arm_features", arm.arm_features.__wrapped__)
    assert choose_instruction_set("int8").name == int8
    assert sorted(fast_dtypes()) == sorted(fast)


def test_an_apple_m1_has_dot_products_and_no_bf16(monkeypatch):
    def sysctlbyname(name, value, *_):
        value._obj.value = name == b"hw.optional.arm.FEAT_DotProd"

    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert arm.arm_features.__wrapped__() == {"neon", "dotprod"}
