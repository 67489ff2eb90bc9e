"""Multiplies a tile of rows by packed weights, and adds the products to scattered rows of sums.

The weights are packed in panels two vectors wide, and the tile is taken in blocks of rows. The
product of one block and one panel stays in registers.
"""

from collections.abc import Iterator
from typing import NamedTuple

from rgat_bench.backends.fused.cpu.instruction_sets import LINE, InstructionSet
from rgat_bench.backends.fused.cpu.kernels.code import F32, I32, Address, Code, Value, Variable
from rgat_bench.backends.fused.cpu.kernels.instructions import (
    TILE_BYTES,
    TILE_ROWS,
    LoweredTileUnit,
    TileUnit,
    dot,
)
from rgat_bench.backends.fused.cpu.kernels.prefetching import RowFetcher

_WORDS_PER_LINE = LINE // 4
_WEIGHTS_AHEAD = 8 * LINE


class _Block(NamedTuple):
    rows: Address
    stride: int
    row_lines: int
    weights: Address
    """The panel's words, which follow its columns' scales and offsets."""
    later_weights: Address
    """A quarter of the next panel, which the vector kernel prefetches during this block."""
    fetcher: RowFetcher
    """Takes a step for each line of the rows."""


def multiply(
    code: Code,
    isa: InstructionSet,
    stride: int,
    tile: Address,
    tile_scales: Address,
    plane_rows: Value,
    count: Value,
    panels: Address,
    heads: Value,
    head_width: Value,
    used_width: Value,
    sums: Address,
    next_rows: Address,
    next_count: Value,
    next_row_bytes: Value,
) -> None:
    """Adds head h's product with tile row `h * plane_rows + i` to the row at `sums[i]`.

    The tile and the list `sums` extend to a whole block. A tile's rows are `stride` bytes apart and
    end in one spare line. Meanwhile, the rows that `next_rows` lists are fetched into the cache.
    """
    columns = isa.panel_columns
    row_lines = stride // LINE - 1
    header_bytes = 8 * columns
    word_bytes = row_lines * LINE * columns
    blocks = (count + (isa.block_rows - 1)) // isa.block_rows
    unit = (LoweredTileUnit if isa.lowered else TileUnit)(code) if isa.has_tiles else None
    steps = heads * (head_width // columns) * blocks * row_lines
    fetcher = RowFetcher(code, next_rows, next_count, next_row_bytes, steps)
    with code.loop(heads) as head, code.loop(head_width, columns) as offset:
        column = head * head_width + offset
        panel = panels + column // columns * (word_bytes + header_bytes)
        with code.loop(blocks) as number:
            first = number * isa.block_rows
            row = head * plane_rows + first
            weights = panel + header_bytes
            later = weights + word_bytes + number * (word_bytes // 4)
            block = _Block(tile + row * stride, stride, row_lines, weights, later, fetcher)
            outputs = _Outputs(isa, panel, tile_scales + 4 * row, sums + 8 * first, column)
            if unit:
                _multiply_tiles(code, isa, unit, block, count - first, outputs)
            else:
                for shape in _shapes(code, isa, count - first, used_width - offset):
                    _multiply_vectors(code, isa, block, shape, outputs)
    if unit:
        unit.release()


class _Outputs(NamedTuple):
    isa: InstructionSet
    panel: Address
    scales: Address
    sums: Address
    column: Value

    def prefetch(self, row: Value | int) -> None:
        for offset in range(0, 4 * self.isa.panel_columns, LINE):
            (self.sums.entry(row) + 4 * self.column + offset).prefetch(level=1)

    def add(self, row: Value | int, products: list[Value]) -> None:
        lanes = self.isa.lanes
        sums = self.sums.entry(row) + 4 * self.column
        for part, product in enumerate(products):
            at = 4 * lanes * part
            total = (sums + at).load(F32, lanes)
            if self.isa.operand == "uint8":
                product += (self.panel + 4 * self.isa.panel_columns + at).load(I32, lanes)
            if self.isa.is_integer:
                scaled = product.to(F32) * (self.panel + at).load(F32, lanes)
                (sums + at).store(total.plus_product(scaled, (self.scales + 4 * row).load(F32)))
            else:
                (sums + at).store(total + product)


def _shapes(
    code: Code, isa: InstructionSet, rows: Value, columns: Value
) -> Iterator[tuple[int, int]]:
    """Emits the caller's loop body for each number of rows and vectors. Only one of them runs."""
    step = isa.block_rows // 3
    is_narrow = (columns <= isa.lanes) & (rows > step)
    with code.when(is_narrow):
        yield isa.block_rows, 1
    with code.when(is_narrow ^ 1):
        for size in code.smallest_that_holds(rows, (step, 2 * step, isa.block_rows)):
            yield size, 2


def _words(code: Code, block: _Block, step: int) -> Iterator[Value]:
    """Writes the loop over the words of a block's rows."""
    with code.loop(block.row_lines * _WORDS_PER_LINE, _WORDS_PER_LINE) as first:
        block.fetcher.step()
        with code.loop(_WORDS_PER_LINE, step) as word:
            yield first + word


def _multiply_vectors(
    code: Code, isa: InstructionSet, block: _Block, shape: tuple[int, int], outputs: _Outputs
) -> None:
    lanes = isa.lanes
    size, vectors = shape
    # Arm multiplies by any one word of a register, though LLVM does not find that form for bf16.
    together = lanes if isa.is_arm and isa.operand != "bf16" else 1
    unrolled = max(together, 1 if isa.lowered or isa.saturates_pairs else 2)
    zeros = code.constant(0, I32 if isa.is_integer else F32, lanes)
    totals = [[Variable(zeros) for _ in range(vectors)] for _ in range(size)]
    rows = [block.rows + row * block.stride for row in range(size)]
    for row in range(size):
        outputs.prefetch(row)
    for first in _words(code, block, unrolled):
        for at in range(0, 2 * lanes * unrolled, LINE):
            (block.later_weights + first * (2 * lanes) + at).prefetch(level=2)
        for word in (first + step for step in range(0, unrolled, together)):
            packed = block.weights + word * (8 * lanes)
            for at in range(0, 4 * lanes * vectors * together, LINE):
                (packed + _WEIGHTS_AHEAD + at).prefetch(level=1)
            weights = [
                [
                    (packed + 4 * lanes * (2 * step + part)).load(I32, lanes)
                    for part in range(vectors)
                ]
                for step in range(together)
            ]
            for values, sums in zip(rows, totals, strict=True):
                words = (values + 4 * word).load(I32, together)
                for step, of_word in enumerate(weights):
                    repeated = words.pick([step] * lanes)
                    for total, vector in zip(sums, of_word, strict=True):
                        total.value = dot(isa, isa.operand, total.value, repeated, vector)
    for row, sums in enumerate(totals):
        outputs.add(row, [total.value for total in sums])


def _multiply_tiles(
    code: Code,
    isa: InstructionSet,
    unit: TileUnit,
    block: _Block,
    rows_left: Value,
    outputs: _Outputs,
) -> None:
    """Registers 0 to 3 hold the products, 4 and 5 the rows, and 6 and 7 the weights."""
    products = code.memory(4 * TILE_BYTES)
    packed = code.constant(LINE)
    count = rows_left.at_most(isa.block_rows)
    with code.loop(count) as row:
        outputs.prefetch(row)
    for size in code.smallest_that_holds(rows_left, (TILE_ROWS, 2 * TILE_ROWS)):
        halves = range(size // TILE_ROWS)
        for register in range(2 * len(halves)):
            unit.zero(register)
        with code.loop(block.row_lines) as line:
            block.fetcher.step()
            weights = block.weights + line * (2 * TILE_BYTES)
            for half in halves:
                rows = block.rows + half * TILE_ROWS * block.stride + line * LINE
                unit.load(4 + half, rows, code.constant(block.stride), reused=True)
                for side in range(2):
                    if not half:
                        unit.load(6 + side, weights + side * TILE_BYTES, packed, reused=False)
                    unit.dot(isa.operand, 2 * half + side, 4 + half, 6 + side)
        for register in range(2 * len(halves)):
            place = products + register // 2 * 2 * TILE_BYTES + register % 2 * LINE
            unit.store(register, place, packed * 2)
    element = I32 if isa.is_integer else F32
    with code.loop(count) as row:
        place = products + row * (2 * LINE)
        outputs.add(row, [(place + at).load(element, isa.lanes) for at in (0, LINE)])
