"""Scores a few sources against a panel of targets, and marks the scores that could be kept."""

from llvmlite import ir

from rgat_bench.backends.fused.cpu.instruction_sets import InstructionSet
from rgat_bench.backends.fused.cpu.kernels.code import F32, I64, Address, Code, Value, Variable
from rgat_bench.backends.fused.cpu.kernels.compiling import arguments_of


def panel_width(isa: InstructionSet) -> int:
    """A panel has this many targets, side by side for each of their values."""
    return isa.lanes * isa.registers // 8


def block_height(isa: InstructionSet, is_perceptron: bool) -> int:
    """This many sources' scores fill the registers. A perceptron needs two more for itself."""
    return 5 if is_perceptron and isa.registers < 32 else 6


def score_panel(
    code: Code,
    isa: InstructionSet,
    is_perceptron: bool,
    count: Value,
    sources: Address,
    panel: Address,
    depth: Value,
    weights: Address,
    thresholds: Address,
    scores: Address,
    marks: Address,
) -> None:
    """A source has `depth` values and an offset. Each sum over its threshold sets a bit."""
    width = panel_width(isa)
    for height in code.smallest_that_holds(count, range(1, block_height(isa, is_perceptron) + 1)):
        rows = [sources + (depth + 1) * (4 * row) for row in range(height)]
        sums = [Variable(code.constant(None, F32, width)) for _ in rows]
        with code.loop(4 * depth, 4) as at:
            targets = (panel + at * width).load(F32, width)
            for values, total in zip(rows, sums, strict=True):
                own = (values + at).load(F32)
                if is_perceptron:
                    weight = (weights + at).load(F32)
                    total.value = total.value.plus_product(targets.at_least(own), weight)
                else:
                    total.value = total.value.plus_product(targets, own)
        for row, total in enumerate(sums):
            (scores + 4 * width * row).store(total.value)
            is_over = total.value > (thresholds + 4 * row).load(F32)
            bits = code.builder.bitcast(is_over.ir, ir.IntType(width))
            (marks + 8 * row).store(is_over.derive(code.builder.zext(bits, I64)))


ScorePanel = arguments_of(score_panel)
