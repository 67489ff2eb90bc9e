"""Fetches the rows of the next tile from memory, a few lines at a time, during a product."""

from rgat_bench.backends.fused.cpu.instruction_sets import LINE
from rgat_bench.backends.fused.cpu.kernels.code import Address, Code, Value, Variable

_MAX_LINES_PER_STEP = 16  # more would fill the queue of misses, where the weights wait too


class RowFetcher:
    def __init__(
        self, code: Code, rows: Address, count: Value, row_bytes: Value, steps: Value
    ) -> None:
        """Spreads `count` rows over this many steps, as far as they fit."""
        self._code = code
        self._rows = rows
        self._count = count
        self._row_bytes = row_bytes
        steps_per_row = (steps // count.at_least(1)).at_least(1)
        lines = ((row_bytes + (LINE - 1)) // LINE + steps_per_row - 1) // steps_per_row
        self._run_bytes = lines.at_most(_MAX_LINES_PER_STEP) * LINE
        self._row = Variable(code.constant(0))
        self._offset = Variable(code.constant(0))

    def step(self) -> None:
        with self._code.when(self._row.value < self._count):
            start = self._rows.entry(self._row.value) + self._offset.value
            left = self._row_bytes - self._offset.value
            with self._code.loop(left.at_most(self._run_bytes), LINE) as at:
                (start + at).prefetch(level=2)
            has_more = left > self._run_bytes
            self._offset.value = has_more.choose(self._offset.value + self._run_bytes, 0)
            self._row.value = has_more.choose(self._row.value, self._row.value + 1)
