"""Kernels that turn rows into attention weights. A quad is four heads' scores or weights."""

import math

from rgat_bench.backends.fused.cpu.engines import LINE, VALUE_BYTES, Engine
from rgat_bench.backends.fused.cpu.kernels.code import F32, I32, I64, Address, Code, Value, Variable
from rgat_bench.backends.fused.cpu.kernels.formats import padded, read_words, stored_column
from rgat_bench.backends.fused.cpu.kernels.instructions import dot, interleave

QUAD = 4
QUAD_BYTES = 4 * QUAD
_SIGN_BITS = -0x7F7F7F80  # of four bytes; flipping them adds 128 to each
MIN_EXPONENT = -50.0  # a smaller weight would change no sum, and denormals are slow


def score(
    code: Code,
    engine: Engine,
    row_format: str,
    rows: Address,
    scales: Address,
    count: Value,
    width: Value,
    vectors: Address,
    out: Address,
) -> None:
    """Writes each row's dot products with four vectors, which `pack_vectors` has laid out."""
    arithmetic = engine.arithmetic(row_format)
    step = engine.lanes * 4 // VALUE_BYTES[arithmetic]
    # Scoring as many rows at once as the registers allow shares the loads of the vectors.
    max_rows = 5 if engine.lanes == 16 else 3 if arithmetic == "fp32" else 2
    zeros = code.constant(0, I32 if "int" in arithmetic else F32, engine.lanes)
    done = Variable(code.constant(0))
    with code.repeat_while(lambda: done.value < count):
        first, left = done.value, count - done.value
        wanted = (left <= max_rows).choose(left, (left + 1) >> 1)
        for size in code.smallest_that_holds(wanted, range(1, max_rows + 1)):
            group = [rows.entry(first + row) for row in range(size)]
            totals = [[Variable(zeros) for _ in range(QUAD)] for _ in group]
            with code.loop(padded(width), step) as column:
                stored = stored_column(column, width)
                words = [read_words(engine, row_format, row, stored) for row in group]
                if arithmetic == "uint8":
                    words = [word ^ _SIGN_BITS for word in words]
                line = vectors + LINE + column * (QUAD * VALUE_BYTES[arithmetic])
                for head in range(QUAD):
                    vector = (line + 4 * engine.lanes * head).load(I32, engine.lanes)
                    for word, sums in zip(words, totals, strict=True):
                        sums[head].value = dot(engine, arithmetic, sums[head].value, word, vector)
            for row, sums in enumerate(totals):
                quad = _sum_lanes([total.value for total in sums])
                if not quad.is_float:
                    quad = (quad + (vectors + QUAD_BYTES).load(I32, QUAD)).to(F32)
                quad *= vectors.load(F32, QUAD) * (scales + 4 * (first + row)).load(F32)
                (out + QUAD_BYTES * (first + row)).store(quad)
            done.value = first + size


def _sum_lanes(heads: list[Value]) -> Value:
    def fold(a: Value, b: Value, element: object) -> Value:
        low, high = interleave(a, b, element)
        return low.view(a.element) + high.view(a.element)

    quads = fold(fold(heads[0], heads[1], I32), fold(heads[2], heads[3], I32), I64)
    while (half := quads.lanes // 2) >= QUAD:
        quads = quads.pick(range(half)) + quads.pick(range(half, 2 * half))
    return quads


def softmax(
    code: Code, engine: Engine, scores: Address, count: Value, target: Address, slope: Address
) -> None:
    """Turns the scores of one target's sources into weights, in place."""
    largest = Variable(code.constant(-math.inf, F32, QUAD))
    total = Variable(code.constant(0, F32, QUAD))
    with code.loop(count * QUAD_BYTES, QUAD_BYTES) as at:
        summed = (scores + at).load(F32, QUAD) + target.load(F32, QUAD)
        activated = leaky_relu(summed, slope.load(F32))
        largest.value = largest.value.at_least(activated)
        (scores + at).store(activated)
    with code.loop(count * QUAD_BYTES, QUAD_BYTES) as at:
        power = exp(((scores + at).load(F32, QUAD) - largest.value).at_least(MIN_EXPONENT))
        total.value += power
        (scores + at).store(power)
    inverse = total.value.like(1) / total.value
    with code.loop(count * QUAD_BYTES, QUAD_BYTES) as at:
        (scores + at).store((scores + at).load(F32, QUAD) * inverse)


def leaky_relu(values: Value, slope: Value) -> Value:
    return (values > 0).choose(values, values * slope)


def exp(x: Value) -> Value:
    """Splits off a power of two, and sums Taylor's series for the rest to fp32's precision."""
    rounder = 1.5 * 2**23
    shifted = x * (1 / math.log(2)) + rounder
    rest = x.plus_product(shifted - rounder, x.like(-math.log(2)))
    series = x.like(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = x.like(1 / math.factorial(power)).plus_product(series, rest)
    return series * (shifted.view(I32) + 127 << 23).view(F32)
