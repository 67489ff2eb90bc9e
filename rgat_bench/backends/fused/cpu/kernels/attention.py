"""Kernels that turn rows into attention weights, for a group of four heads at a time."""

import math
from collections.abc import Callable

from rgat_bench.backends.fused.cpu.instruction_sets import LINE, VALUE_BYTES, InstructionSet
from rgat_bench.backends.fused.cpu.kernels.code import F32, I32, I64, Address, Code, Value, Variable
from rgat_bench.backends.fused.cpu.kernels.formats import (
    padded,
    read_floats,
    read_words,
    stored_column,
)
from rgat_bench.backends.fused.cpu.kernels.instructions import dot, interleave

HEAD_GROUP = 4
HEAD_GROUP_BYTES = 4 * HEAD_GROUP
_SIGN_BITS = -0x7F7F7F80  # of four bytes; flipping them adds 128 to each
KEYS_AHEAD = 4
MIN_EXPONENT = -85.0  # a smaller power counts as zero, since denormals are slow


def score(
    code: Code,
    isa: InstructionSet,
    row_format: str,
    rows: Address,
    scales: Address,
    count: Value,
    width: Value,
    vectors: Address,
    out: Address,
) -> None:
    """Writes each row's dot products with four vectors, which `pack_vectors` has laid out."""
    arithmetic = isa.arithmetic(row_format)
    step = isa.lanes * 4 // VALUE_BYTES[arithmetic]
    # Scoring as many rows at once as the registers allow shares the loads of the vectors.
    max_rows = 5 if isa.registers == 32 else 3 if arithmetic == "fp32" else 2
    zeros = code.constant(0, I32 if "int" in arithmetic else F32, isa.lanes)
    done = Variable(code.constant(0))
    with code.repeat_while(lambda: done.value < count):
        first = done.value
        left = count - done.value
        wanted = (left <= max_rows).choose(left, (left + 1) >> 1)
        for size in code.smallest_that_holds(wanted, range(1, max_rows + 1)):
            group = [rows.entry(first + row) for row in range(size)]
            totals = [[Variable(zeros) for _ in range(HEAD_GROUP)] for _ in group]
            with code.loop(padded(width), step) as column:
                stored = stored_column(column, width)
                for row in range(size):
                    later = rows.entry(first + row + max_rows)
                    (later + stored * VALUE_BYTES[row_format]).prefetch(level=1)
                words = [
                    read_words(arithmetic, row_format, row, stored, isa.lanes) for row in group
                ]
                if arithmetic == "uint8":
                    words = [word ^ _SIGN_BITS for word in words]
                line = vectors + LINE + column * (HEAD_GROUP * VALUE_BYTES[arithmetic])
                for head in range(HEAD_GROUP):
                    vector = (line + 4 * isa.lanes * head).load(I32, isa.lanes)
                    for word, sums in zip(words, totals, strict=True):
                        sums[head].value = dot(isa, arithmetic, sums[head].value, word, vector)
            for row, sums in enumerate(totals):
                by_head = _sum_lanes([total.value for total in sums])
                if not by_head.is_float:
                    by_head = (by_head + (vectors + HEAD_GROUP_BYTES).load(I32, HEAD_GROUP)).to(F32)
                by_head *= vectors.load(F32, HEAD_GROUP) * (scales + 4 * (first + row)).load(F32)
                (out + HEAD_GROUP_BYTES * (first + row)).store(by_head)
            done.value = first + size


def match(
    code: Code,
    isa: InstructionSet,
    key_format: str,
    query_format: str,
    is_additive: bool,
    has_features: bool,
    has_folded_keys: bool,
    rows: Address,
    scales: Address,
    count: Value,
    query: Address,
    query_scale: Address,
    first_head: Value,
    heads: Value,
    head_width: Value,
    row_width: Value,
    vectors: Address,
    slope: Address,
    features: Address,
    feature_width: Value,
    projection: Address,
    out: Address,
) -> None:
    """Writes four heads' scores for each of a target's edges, as `Matching` defines them."""
    lanes = isa.lanes
    zeros = code.constant(0, F32, isa.lanes)
    size = VALUE_BYTES[key_format]
    negative_slope = slope.load(F32)
    factor = query_scale.load(F32)

    def part_of_score(edge: Value, column: Value, key_column: Value) -> Value:
        key = read_floats(key_format, rows.entry(edge) + size * key_column, lanes)
        own = read_floats(query_format, query + VALUE_BYTES[query_format] * column, lanes)
        key = key * (scales + 4 * edge).load(F32) if key_format == "int8" else key
        own = own * factor if query_format == "int8" else own
        if has_features:
            total = Variable(key)
            with code.loop(feature_width) as number:
                weights = (projection + 4 * (number * heads * head_width + column)).load(F32, lanes)
                total.value = total.value.plus_product(
                    weights, (features.entry(edge) + 4 * number).load(F32)
                )
            key = total.value
        if not is_additive:
            return key * own
        return leaky_relu(key + own, negative_slope) * (vectors + 4 * column).load(F32, lanes)

    with code.loop(count) as edge:
        totals = [Variable(zeros) for _ in range(HEAD_GROUP)]
        for head, total in enumerate(totals):
            with code.when(first_head + head < heads), code.loop(head_width, 2 * lanes) as offset:
                column = (first_head + head) * head_width + offset
                stored = stored_column(offset, row_width) if has_folded_keys else column
                for at in range(0, 2 * lanes * size, LINE):
                    (rows.entry(edge + KEYS_AHEAD) + size * stored + at).prefetch(level=1)
                low, high = (part_of_score(edge, column + at, stored + at) for at in (0, lanes))
                total.value += low + high
        (out + HEAD_GROUP_BYTES * edge).store(_sum_lanes([total.value for total in totals]))


def _sum_lanes(heads: list[Value]) -> Value:
    def fold(a: Value, b: Value, element: object) -> Value:
        low, high = interleave(a, b, element)
        return low.view(a.element) + high.view(a.element)

    by_head = fold(fold(heads[0], heads[1], I32), fold(heads[2], heads[3], I32), I64)
    while (half := by_head.lanes // 2) >= HEAD_GROUP:
        by_head = by_head.pick(range(half)) + by_head.pick(range(half, 2 * half))
    return by_head


def softmax(
    code: Code, isa: InstructionSet, scores: Address, count: Value, target: Address, slope: Address
) -> None:
    """Turns the scores of one target's sources into weights, in place, a register at a time.

    It reads up to a register past the last score, and leaves that as it was.
    """
    lanes = isa.lanes
    size = count * HEAD_GROUP_BYTES
    offsets = code.constant([4 * lane for lane in range(lanes)], I32, lanes)

    def for_each_edge(by_head: Value) -> Value:
        return by_head.pick(lane % HEAD_GROUP for lane in range(lanes))

    def over_the_edges(values: Value, join: Callable[[Value, Value], Value]) -> Value:
        while (half := values.lanes // 2) >= HEAD_GROUP:
            values = join(values.pick(range(half)), values.pick(range(half, 2 * half)))
        return for_each_edge(values)

    def activated(given: Value) -> Value:
        return leaky_relu(given + targets, slope.load(F32))

    targets = for_each_edge(target.load(F32, HEAD_GROUP))
    largest = Variable(code.constant(-math.inf, F32, lanes))
    total, excess = (Variable(code.constant(0, F32, lanes)) for _ in range(2))
    with code.loop(size, 4 * lanes) as at:
        is_own = offsets < (size - at).to(I32)
        given = (scores + at).load(F32, lanes)
        largest.value = is_own.choose(largest.value.at_least(activated(given)), largest.value)
    peak = over_the_edges(largest.value, Value.at_least)
    with code.loop(size, 4 * lanes) as at:
        is_own = offsets < (size - at).to(I32)
        given = (scores + at).load(F32, lanes)
        power = exp(is_own.choose(activated(given) - peak, 0))
        # This is Kahan's summation, since a plain sum over a hub's edges would drift.
        term = is_own.choose(power, 0) - excess.value
        earlier = total.value
        total.value = earlier + term
        excess.value = (total.value - earlier) - term
        (scores + at).store(is_own.choose(power, given))
    inverse = total.value.like(1) / over_the_edges(total.value, Value.__add__)
    with code.loop(size, 4 * lanes) as at:
        is_own = offsets < (size - at).to(I32)
        given = (scores + at).load(F32, lanes)
        (scores + at).store(is_own.choose(given * inverse, given))


def leaky_relu(values: Value, slope: Value) -> Value:
    return (values > 0).choose(values, values * slope)


def exp(x: Value) -> Value:
    """Splits off a power of two, and sums Taylor's series for the rest to fp32's precision."""
    is_negligible = x < MIN_EXPONENT
    x = x.at_least(MIN_EXPONENT)
    rounder = 1.5 * 2**23
    shifted = x * (1 / math.log(2)) + rounder
    rest = x.plus_product(shifted - rounder, x.like(-math.log(2)))
    series = x.like(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = x.like(1 / math.factorial(power)).plus_product(series, rest)
    return is_negligible.choose(x.like(0), series * (shifted.view(I32) + 127 << 23).view(F32))
