"""Holds the targets in the layout that a decoder's form needs, and offers every pair's score."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.backends.fused.cpu.instruction_sets import InstructionSet, instruction_sets_for
from rgat_bench.backends.fused.cpu.kernels.compiling import compile_kernel
from rgat_bench.backends.fused.cpu.kernels.ranking import block_height, panel_width, score_panel
from rgat_bench.backends.ranking.selecting import Excluded, Heaps, offer_block, offer_panels
from rgat_bench.host.limits import require_memory
from rgat_bench.host.parallel import steps_of_all
from rgat_bench.links.decoder import Decoder
from rgat_bench.links.forms import Form, VectorForm, ranking_form

_SOURCES_PER_TASK = 120  # they stay in the cache while every panel goes by
_PRODUCTS_PER_THREAD = 50_000_000  # fewer take less time than starting a thread does
_TORCHS_COST = 100
_BLOCK_VALUES = 1 << 19
_ROWS_PER_STEP = 1 << 14
_NO_NUMBERS = np.empty(0, np.int64)
_NO_WEIGHTS = np.empty(0, np.float32)


class Targets(NamedTuple):
    table: np.ndarray
    is_allowed: np.ndarray
    """Says for each place of the table whether it may be offered."""
    numbers: np.ndarray = _NO_NUMBERS
    """Has each place's target, ascending, unless the places are the targets."""


class Ranker(ABC):
    def __init__(self, decoder: Decoder, form: Form) -> None:
        self._form = form
        self.depth = form.targets.width(decoder.widths[1])
        """A target takes this many values."""
        self.cost = self.depth if isinstance(form, VectorForm) else _TORCHS_COST * self.depth
        """A pair takes about as long as this many of the kernel's products."""

    def new_table(self, count: int) -> np.ndarray:
        require_memory(4 * count * self.depth, "keeping the candidates' embeddings")
        return np.zeros(self._table_shape(count), np.float32)

    def put(self, table: np.ndarray, places: np.ndarray, rows: np.ndarray) -> None:
        """Takes the encoder's rows of some targets."""
        for start in range(0, len(places), _ROWS_PER_STEP):
            step = slice(start, start + _ROWS_PER_STEP)
            table[self._where(places[step])] = self._form.targets(rows[step])

    @abstractmethod
    def offer(self, rows: np.ndarray, targets: Targets, heaps: Heaps, excluded: Excluded) -> None:
        """Takes the encoder's rows of the sources."""

    @abstractmethod
    def _table_shape(self, count: int) -> tuple[int, ...]: ...

    @abstractmethod
    def _where(self, places: np.ndarray) -> tuple: ...


class KernelRanker(Ranker):
    """Its table is a row of panels, and no score leaves the first-level cache."""

    def __init__(
        self, decoder: Decoder, form: VectorForm, threads: int, isa: InstructionSet | None = None
    ) -> None:
        super().__init__(decoder, form)
        isa = isa or instruction_sets_for("fp32")[0]
        is_perceptron = form.weights is not None
        self._threads = threads
        self._width = panel_width(isa)
        self._kernel = (
            compile_kernel(score_panel, isa, is_perceptron).address,
            block_height(isa, is_perceptron),
            _NO_WEIGHTS if form.weights is None else form.weights,
            form.has_sigmoid,
        )

    def offer(self, rows: np.ndarray, targets: Targets, heaps: Heaps, excluded: Excluded) -> None:
        sources = np.ascontiguousarray(self._form.sources(rows), np.float32)
        bits = np.packbits(targets.is_allowed, bitorder="little")
        bits.resize(len(targets.table) * self._width // 8, refcheck=False)
        allowed = bits.view(f"<u{self._width // 8}").astype(np.uint64)
        rest = targets.table, allowed, targets.numbers, *self._kernel

        def task(first: int, size: int) -> Generator[None, None, None]:
            yield offer_panels(heaps, excluded, first, sources[first : first + size], *rest)

        threads = min(self._threads, len(rows) * targets.table.size // _PRODUCTS_PER_THREAD) or 1
        count = threads * -(-len(rows) // (threads * _SOURCES_PER_TASK))
        size = -(-len(rows) // count)
        tasks = [task(first, size) for first in range(0, len(rows), size)]
        list(steps_of_all(tasks, threads) if threads > 1 else map(next, tasks))

    def _table_shape(self, count: int) -> tuple[int, ...]:
        return -(-count // self._width), self.depth, self._width

    def _where(self, places: np.ndarray) -> tuple:
        return places // self._width, slice(None), places % self._width


class TorchRanker(Ranker):
    """Runs what is left of the decoder on blocks of pairs."""

    def offer(self, rows: np.ndarray, targets: Targets, heaps: Heaps, excluded: Excluded) -> None:
        sources = torch.from_numpy(self._form.sources(rows))
        table = torch.from_numpy(targets.table)

        def scores_of(block: slice, places: np.ndarray) -> np.ndarray:
            own, others = sources[block], table[places]
            pairs = own.repeat_interleave(len(others), 0), others.repeat(len(own), 1)
            return self._form.scores(*pairs).float().numpy()

        offer_in_blocks(scores_of, max(1, _BLOCK_VALUES // self.depth), targets, heaps, excluded)

    def _table_shape(self, count: int) -> tuple[int, ...]:
        return count, self.depth

    def _where(self, places: np.ndarray) -> tuple:
        return (places,)


def ranker_for(decoder: Decoder, threads: int) -> Ranker:
    form = ranking_form(decoder)
    if isinstance(form, VectorForm):
        return KernelRanker(decoder, form, threads)
    return TorchRanker(decoder, form)


def offer_in_blocks(
    scores_of: Callable[[slice, np.ndarray], np.ndarray],
    most_pairs: int,
    targets: Targets,
    heaps: Heaps,
    excluded: Excluded,
) -> None:
    """`scores_of` takes some sources and some places, and gives all of their pairs' scores."""
    allowed = np.flatnonzero(targets.is_allowed)
    for start in range(0, len(allowed), most_pairs):
        places = allowed[start : start + most_pairs]
        numbers = targets.numbers[places] if len(targets.numbers) else places
        height = most_pairs // len(places)
        for first in range(0, len(heaps.scores), height):
            scores = scores_of(slice(first, first + height), places).reshape(-1, len(places))
            offer_block(heaps, excluded, first, numbers, np.ascontiguousarray(scores))
