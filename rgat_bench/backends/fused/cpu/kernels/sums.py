"""Kernels that compute the weighted sum of one target's source rows."""

import math
from collections.abc import Callable, Iterator
from itertools import chain, product
from typing import NamedTuple

from rgat_bench.backends.fused.cpu.instruction_sets import LINE, VALUE_BYTES, InstructionSet
from rgat_bench.backends.fused.cpu.kernels.attention import HEAD_GROUP, HEAD_GROUP_BYTES
from rgat_bench.backends.fused.cpu.kernels.code import (
    F32,
    F64,
    I8,
    I16,
    I32,
    Address,
    Code,
    Value,
    Variable,
)
from rgat_bench.backends.fused.cpu.kernels.formats import (
    TINY,
    bf16_bits,
    magnitude,
    padded,
    quantise_row,
    read_floats,
    read_words,
    stored_column,
    write_floats,
)
from rgat_bench.backends.fused.cpu.kernels.instructions import (
    dot,
    join_as_bf16,
    narrow,
    times_fraction,
    transpose,
)

ROWS_AHEAD = 10
"""The prefetch distance: while a row is summed, the row this many entries later is fetched."""
# Weights are rounded to bytes only if that changes their total by at most 3%, and if the total
# leaves the sums enough digits in int16. Otherwise, as among a hub's edges, floats are summed.
_MIN_MEAN_WEIGHT = 16
_MAX_TOTAL_WEIGHT = 2.0**20
_BLOCK_EDGES = 512


class _Edges(NamedTuple):
    rows: Address
    scales: Address
    weights: Address
    degree: Value
    has_heads: bool
    pieces: int
    arithmetic: str

    def weight(self, edge: Value) -> Value:
        """Returns the edge's four weights, multiplied by its row's scale."""
        scale = (self.scales + 4 * edge).load(F32)
        if not self.has_heads:
            return scale.repeated(HEAD_GROUP)
        return (self.weights + HEAD_GROUP_BYTES * edge).load(F32, HEAD_GROUP) * scale


class _Head(NamedTuple):
    """Holds the addresses to which one head's sum is written."""

    row: Address
    scale: Address
    unscaled: Address
    """Holds a sum until its largest value, and so its scale, is known."""


def pieces_at_once(isa: InstructionSet, width: int) -> int:
    """One head has the registers for more columns than four do, and longer reads are faster."""
    most = 2 if isa.is_arm else HEAD_GROUP  # there more would spill, as narrow rows are widened
    return math.gcd(width // isa.summed_columns, most)


def mix(
    code: Code,
    isa: InstructionSet,
    row_format: str,
    head_count: int,
    pieces: int,
    rows: Address,
    scales: Address,
    weights: Address,
    count: Value,
    width: Value,
    tile_row: Address,
    tile_scale: Address,
    tile_stride: Value,
    plane_rows: Value,
    scratch: Address,
) -> None:
    """Writes the weighted sums of one or four heads to a tile, `plane_rows` rows apart.

    One head is weighted by the scales alone. The weights are overwritten in any case. The scratch
    memory holds four rows of floats. It sums this many `pieces` of a row at once, each of
    `isa.summed_columns`.
    """
    edges = _Edges(rows, scales, weights, count, head_count > 1, pieces, isa.arithmetic(row_format))
    heads = [
        _Head(
            tile_row + head * plane_rows * tile_stride,
            tile_scale + head * plane_rows * 4,
            scratch + head * padded(width) * 4,
        )
        for head in range(head_count)
    ]
    if "int" not in edges.arithmetic:
        _mix_floats(code, isa, row_format, edges, width, heads)
        return
    factor, total = _byte_factor(code, edges)
    fits = (total > count.to(F32) * _MIN_MEAN_WEIGHT) & (total < _MAX_TOTAL_WEIGHT)  # NaN does not
    misfits = fits.choose(code.constant(0, I32, HEAD_GROUP), 1).total()
    with code.when(misfits < 1):
        _mix_integers(code, isa, row_format, edges, width, heads, factor, total)
    with code.when(misfits > 0):
        _mix_floats(code, isa, row_format, edges._replace(arithmetic="fp32"), width, heads)


def _mix_floats(
    code: Code,
    isa: InstructionSet,
    row_format: str,
    edges: _Edges,
    width: Value,
    heads: list[_Head],
) -> None:
    size = VALUE_BYTES[isa.operand]
    is_bf16 = edges.arithmetic == "bf16"
    if is_bf16 or edges.has_heads:
        _pack_weights(code, edges, 2 if is_bf16 else 1, lambda w: bf16_bits(w) if is_bf16 else w)
    largest = [Variable(code.constant(0, I32, isa.lanes)) for _ in heads]
    for column, totals in _weighted_sums(code, isa, row_format, edges, width, len(heads)):
        for head, sums, peak in zip(heads, totals, largest, strict=True):
            if isa.operand == "bf16":
                for part, (a, b) in enumerate(_pairs(sums)):
                    out = head.row + size * (column + 2 * part * isa.lanes)
                    if is_bf16:  # its dot products leave the columns interleaved
                        out.store(narrow(isa, bf16_bits(a), bf16_bits(b)))
                    else:
                        out.store(join_as_bf16(isa, a, b))
                continue
            for part, total in enumerate(sums):
                at = column + part * isa.lanes
                if isa.is_integer:
                    peak.value = peak.value.at_least(magnitude(total))
                    (head.unscaled + 4 * at).store(total)
                else:
                    write_floats(isa.operand, head.row + size * at, total)
    if not isa.is_integer:
        return
    for head, peak in zip(heads, largest, strict=True):
        scale = quantise_row(code, isa.operand, head.unscaled, padded(width), peak, head.row)
        head.scale.store(scale)


def _mix_integers(
    code: Code,
    isa: InstructionSet,
    row_format: str,
    edges: _Edges,
    width: Value,
    heads: list[_Head],
    factor: Value,
    total_weight: Value,
) -> None:
    """Rounds weights to bytes, narrows the sums to int16, and scales them to int8's range."""
    per_word = 4 // VALUE_BYTES[edges.arithmetic]
    _pack_weights(code, edges, per_word, lambda weight: (weight * factor + 0.5).to(I32))
    # The float's exponent gives the minimum shift that fits 127 times the total weight in int16.
    shifts = (((total_weight * (1 / 256)).view(I32) >> 23) - 126).at_least(0)
    largest = [Variable(code.constant(0, I16, 2 * isa.lanes)) for _ in heads]
    for column, totals in _weighted_sums(code, isa, row_format, edges, width, len(heads)):
        for number, (head, sums, peak) in enumerate(zip(heads, totals, largest, strict=True)):
            for part, pair in enumerate(_pairs([total >> shifts[number] for total in sums])):
                short = narrow(isa, *pair)
                peak.value = peak.value.at_least(magnitude(short))
                (head.unscaled + 2 * column + 4 * isa.lanes * part).store(short)

    # The heads' divisions are made together, since each would be waited for.
    peaks = code.constant(0, I16, HEAD_GROUP)
    for number, peak in enumerate(largest):
        peaks = peaks.with_lane(number, peak.value.largest())
    peaks = peaks.to(F32).at_least(128)
    fractions = (peaks.like(127 * 32768) / peaks).to(I16)
    units = (shifts.like(1) << shifts).to(F32) / factor
    scales = units * 32768 / fractions.to(F32)
    for number, head in enumerate(heads):
        head.scale.store(scales[number])
    with code.loop(padded(width), per_word * isa.lanes) as column:
        for number, head in enumerate(heads):
            _write_bytes(isa, per_word, head, column, fractions[number])


def _byte_factor(code: Code, edges: _Edges) -> tuple[Value, Value]:
    """Returns the factor that makes each head's largest weight 255, and a bound on the total.

    The bound is on the sum of that head's scaled and rounded weights.
    """
    largest, total = (Variable(code.constant(TINY, F32, HEAD_GROUP)) for _ in range(2))
    with code.loop(edges.degree) as edge:
        largest.value = largest.value.at_least(edges.weight(edge))
        total.value += edges.weight(edge)
    factor = largest.value.like(255) / largest.value
    return factor, total.value * factor + edges.degree.to(F32) * 0.5


def _write_bytes(
    isa: InstructionSet, per_word: int, head: _Head, column: Value, fraction: Value
) -> None:
    shorts = (
        (head.unscaled + 2 * column + 4 * isa.lanes * part).load(I16, 2 * isa.lanes)
        for part in range(per_word // 2)
    )
    scaled = [times_fraction(isa, values, fraction) for values in shorts]
    values = narrow(isa, *scaled) if per_word == 4 else scaled[0].to(I8)
    (head.row + column).store(values ^ -128 if isa.operand == "uint8" else values)


def _pack_weights(
    code: Code, edges: _Edges, per_word: int, encode: Callable[[Value], Value]
) -> None:
    """Packs the weights of `per_word` edges into one word per head, over the first edge's."""
    bits = 32 // per_word
    with code.loop(edges.degree, per_word) as first:
        words = code.constant(0, I32, HEAD_GROUP)
        for place in range(per_word):
            weight = edges.weight((first + place).at_most(edges.degree - 1))
            encoded = encode((first + place < edges.degree).choose(weight, 0)).view(I32)
            words |= (encoded & (1 << bits) - 1) << bits * place
        (edges.weights + HEAD_GROUP_BYTES * first).store(words)


def _weighted_sums(
    code: Code, isa: InstructionSet, row_format: str, edges: _Edges, width: Value, heads: int
) -> Iterator[tuple[Value, list[list[Value]]]]:
    """Writes the loop over columns. The caller's loop body gets each head's vectors of sums."""
    arithmetic = edges.arithmetic
    size = VALUE_BYTES[row_format]
    per_word = 4 // VALUE_BYTES[arithmetic]
    piece = isa.summed_columns
    vectors = edges.pieces * piece // isa.lanes
    is_packed = per_word > 1 or edges.has_heads
    zeros = code.constant(0, I32 if "int" in arithmetic else F32, isa.lanes)
    with code.loop(padded(width), vectors * isa.lanes) as column:
        starts = [stored_column(column + n * piece, width) for n in range(edges.pieces)]
        totals = [[Variable(zeros) for _ in range(vectors)] for _ in range(heads)]
        for first in _summing_loop(code, edges.degree, per_word, list(chain(*totals))):
            places = [(first + n).at_most(edges.degree - 1) for n in range(per_word)]
            group = [edges.rows.entry(place) for place in places]
            for place, at in product(places, range(0, vectors * isa.lanes * size, LINE)):
                (edges.rows.entry(place + ROWS_AHEAD) + starts[0] * size + at).prefetch(level=2)
            columns = [
                words
                for start, at in product(starts, range(0, piece, per_word * isa.lanes))
                for words in transpose(
                    [
                        read_words(arithmetic, row_format, row, start + at, isa.lanes)
                        for row in group
                    ]
                )
            ]
            for head, sums in enumerate(totals):
                packed = edges.weights + HEAD_GROUP_BYTES * first + 4 * head
                word = (packed if is_packed else edges.scales + 4 * first).load(I32)
                weights = word.repeated(isa.lanes)
                for total, words in zip(sums, columns, strict=True):
                    total.value = dot(isa, arithmetic, total.value, weights, words)
        yield column, [[total.value for total in sums] for sums in totals]


def _summing_loop(code: Code, count: Value, step: int, totals: list[Variable]) -> Iterator[Value]:
    """Writes a loop over edges, whose body adds to these totals. They must start at zero.

    A running sum of floats drifts as it grows. So a hub's edges are summed in blocks, and the
    blocks' sums are kept in float64.
    """
    if not any(total.value.is_float for total in totals):
        with code.loop(count, step) as edge:
            yield edge
        return
    lanes = totals[0].value.lanes
    kept = code.memory(8 * lanes * len(totals), stays_in_memory=True)
    with code.loop(count, _BLOCK_EDGES) as start:
        with code.loop((count - start).at_most(_BLOCK_EDGES), step) as offset:
            yield start + offset
        with code.when(count > _BLOCK_EDGES):
            has_more = start + _BLOCK_EDGES < count
            for number, total in enumerate(totals):
                place = kept + 8 * lanes * number
                block = total.value.to(F64)
                so_far = (start > 0).choose(place.load(F64, lanes) + block, block)
                place.store(so_far)
                total.value = has_more.choose(total.value.like(0), so_far.to(F32))


def _pairs(values: list[Value]) -> list[tuple[Value, Value]]:
    return list(zip(values[::2], values[1::2], strict=True))


def _larger(a: Value, b: Value) -> Value:
    """Keeps a NaN of either."""
    return (b <= a).choose(a, (a <= math.inf).choose(b, a))


def largest(
    code: Code,
    isa: InstructionSet,
    row_format: str,
    rows: Address,
    scales: Address,
    weights: Address,
    count: Value,
    width: Value,
    tile_row: Address,
    tile_scale: Address,
    tile_stride: Value,
    plane_rows: Value,
    scratch: Address,
) -> None:
    """Writes each column's largest value to a tile. It is called as `mix` is."""
    lanes = 4 * isa.lanes
    size = VALUE_BYTES[row_format]
    peak = Variable(code.constant(0, I32, isa.lanes))
    with code.loop(padded(width), lanes) as column:
        start = size * stored_column(column, width)
        found = Variable(code.constant(-math.inf, F32, lanes))
        with code.loop(count) as edge:
            for at in range(0, size * lanes, LINE):
                (rows.entry(edge + ROWS_AHEAD) + start + at).prefetch(level=2)
            values = read_floats(row_format, rows.entry(edge) + start, lanes) * (
                scales + 4 * edge
            ).load(F32)
            found.value = _larger(found.value, values)
        if isa.is_integer:
            (scratch + 4 * column).store(found.value)
            peak.value = peak.value.at_least(magnitude(found.value).largest())
        else:
            write_floats(isa.operand, tile_row + VALUE_BYTES[isa.operand] * column, found.value)
    if isa.is_integer:
        tile_scale.store(quantise_row(code, isa.operand, scratch, padded(width), peak, tile_row))


_JOINS: dict[str, Callable[[Value, Value, Value], Value]] = {
    "add": Value.plus_product,
    "times": lambda total, values, weight: total * (values * weight),
    "at_least": lambda total, values, weight: _larger(total, values * weight),
}


def add_projected(
    code: Code,
    isa: InstructionSet,
    row_format: str,
    join: str,
    has_heads: bool,
    panels: int,
    rows: Address,
    scales: Address,
    weights: Address,
    count: Value,
    first_head: Value,
    heads: Value,
    head_width: Value,
    row_offset: Value,
    out: Address,
) -> None:
    """Adds rows that are already projected to `out`, for up to four heads.

    With the `join` "times" or "at_least", it multiplies `out` by them or raises it to them.
    """
    lanes = panels * isa.panel_columns
    size = VALUE_BYTES[row_format]
    is_sum = join == "add"
    with code.loop(heads) as head, code.loop(head_width, lanes) as offset:
        column = (first_head + head) * head_width + offset
        start = row_offset + size * column
        earlier = (out + 4 * column).load(F32, lanes)
        total = Variable(earlier.like(0) if is_sum else earlier)
        for edge in _summing_loop(code, count, 1, [total] if is_sum else []):
            weight = (scales + 4 * edge).load(F32)
            if has_heads:
                weight *= (weights + HEAD_GROUP_BYTES * edge + 4 * head).load(F32)
            for at in range(0, size * lanes, LINE):
                (rows.entry(edge + ROWS_AHEAD) + start + at).prefetch(level=2)
            values = read_floats(row_format, rows.entry(edge) + start, lanes)
            total.value = _JOINS[join](total.value, values, weight)
        (out + 4 * column).store(earlier + total.value if is_sum else total.value)
