"""Packs the weights once, in the order and the number format that the kernels read."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgat_bench.backends.fused.cpu.instruction_sets import CHUNK, LINE, VALUE_BYTES, InstructionSet
from rgat_bench.backends.fused.cpu.kernels import attention, products
from rgat_bench.backends.fused.cpu.kernels.attention import HEAD_GROUP
from rgat_bench.backends.fused.cpu.kernels.compiling import compile_kernel
from rgat_bench.backends.fused.cpu.memory import Arena
from rgat_bench.backends.fused.cpu.records import TILE_FORMATS, CopiedRun, Product, Scorer
from rgat_bench.backends.widths import round_up, widened
from rgat_bench.graph.features import DTYPES, Columns, FeatureTable
from rgat_bench.network.copies import Copy
from rgat_bench.network.description import Term, Update, map_tensors

_TILE_ROWS = 48  # enough to amortise reading the weights, and few enough to stay in cache
_PADDING = -1


class RowLayout(NamedTuple):
    """Describes the number format and the padding of one table's rows."""

    row_format: str
    columns: Tensor
    """Maps each padded column to the model's column, or to -1 where the weights must be zero."""

    @classmethod
    def of_features(cls, row_format: str, width: int) -> "RowLayout":
        """Matches `stored_column`, which ends the last chunk where the row ends."""
        whole = width // CHUNK * CHUNK
        padding = torch.full([-width % CHUNK], _PADDING)
        last = [padding, torch.arange(whole, width)][:: 1 if whole else -1]
        return cls(row_format, torch.cat([torch.arange(whole), *last]))

    @classmethod
    def of_outputs(
        cls, row_format: str, width: int, heads: int, isa: InstructionSet
    ) -> "RowLayout":
        """Each head is padded to whole panels, and then the row to whole chunks."""
        numbered = 1 + torch.arange(width).view(heads, -1)
        by_head = widened(numbered, round_up(width // heads, isa.panel_columns)).flatten()
        return cls(row_format, widened(by_head, round_up(len(by_head), CHUNK)) - 1)

    @property
    def width(self) -> int:
        return len(self.columns)

    def arranged(self, values: Tensor) -> Tensor:
        """Puts the last dimension of `values` in this layout."""
        return widened(values, values.shape[-1] + 1)[..., self.columns]


def pack_product(
    isa: InstructionSet, weights: Tensor, heads: int, inputs: RowLayout, arena: Arena
) -> Product:
    """Packs panels that hold their columns' scales and offsets, and then the weights by input."""
    columns = isa.panel_columns
    head_width = round_up(len(weights) // heads, columns)
    by_head = widened(inputs.arranged(weights).T.unflatten(1, (heads, -1)), head_width)
    values = by_head.flatten(1).T.contiguous()
    table = _within_pair_limit(values) if isa.saturates_pairs else _stored(values, isa.dtype)
    words, scales, offsets = _as_words(table, isa.operand)
    if isa.has_tiles:  # each register's 16 words by 16 columns lie together
        panels = words.view(-1, 2, 16, words.shape[1] // 16, 16).permute(0, 3, 1, 4, 2)
    else:
        panels = words.unflatten(0, (-1, columns)).transpose(1, 2)
    packed = torch.cat([scales.view(-1, columns), offsets.view(-1, columns), panels.flatten(1)], 1)
    stride = _tile_stride(isa, inputs)
    return no_product(isa, len(weights), heads)._replace(
        kernel=compile_kernel(products.multiply, isa, stride).address,
        panels=arena.store(packed),
        tile_stride=stride,
        tile_rows=isa.block_rows if isa.has_tiles else round_up(_TILE_ROWS, isa.block_rows),
    )


def pack_copy(
    isa: InstructionSet, copy: Copy, heads: int, inputs: RowLayout, sums: RowLayout, arena: Arena
) -> Product:
    """Finds the runs of columns that lie side by side in both layouts."""
    scales = sums.arranged(copy.scales).float()
    targets = np.flatnonzero(scales.numpy())
    places = np.empty(copy.inputs + 1, np.int64)  # the last receives the padding
    places[inputs.columns.numpy()] = np.arange(inputs.width)
    sources = places[copy.columns[sums.columns.numpy()[targets]]]
    is_first = (np.diff(sources, prepend=-2) != 1) | (np.diff(targets, prepend=-2) != 1)
    bounds = [*np.flatnonzero(is_first), len(targets)]
    runs = [
        CopiedRun(source=sources[first], target=targets[first], length=end - first)
        for first, end in pairwise(bounds)
    ]
    return no_product(isa, len(copy), heads)._replace(
        tile_stride=_tile_stride(isa, inputs),
        runs=arena.store_records(CopiedRun, runs) if runs else 0,
        run_count=len(runs),
        run_scales=arena.store(scales),
        tile_format=TILE_FORMATS.index(isa.operand),
    )


def no_product(isa: InstructionSet, outputs: int, heads: int) -> Product:
    """Has only the sizes, for a term whose rows need no product."""
    width = outputs // heads
    return Product(
        kernel=0,
        panels=0,
        heads=heads,
        head_width=round_up(width, isa.panel_columns),
        used_width=width,
        tile_stride=LINE,
        tile_rows=_TILE_ROWS,
    )


def _tile_stride(isa: InstructionSet, inputs: RowLayout) -> int:
    """One spare line keeps a block's rows out of each other's cache sets."""
    return inputs.width * VALUE_BYTES[isa.operand] + LINE


def pack_vectors(isa: InstructionSet, vectors: Tensor, inputs: RowLayout, arena: Arena) -> Scorer:
    """Packs each four heads as a line of scales and offsets, then interleaved by register."""
    arithmetic = isa.arithmetic(inputs.row_format)
    padded = widened(inputs.arranged(vectors).T, round_up(len(vectors), HEAD_GROUP)).T
    dtype = "int8" if "int" in arithmetic else arithmetic
    words, scales, offsets = _as_words(_stored(padded.contiguous(), dtype), arithmetic)
    header = widened(
        torch.cat([scales.view(-1, HEAD_GROUP), offsets.view(-1, HEAD_GROUP)], 1), LINE // 4
    )
    turns = words.view(len(header), HEAD_GROUP, -1, isa.lanes).transpose(1, 2)
    packed = torch.cat([header, turns.flatten(1)], 1)
    kernel = compile_kernel(attention.score, isa, inputs.row_format).address
    return Scorer(kernel=kernel, vectors=arena.store(packed), group_bytes=packed[0].nbytes)


def _stored(values: Tensor, dtype: str) -> FeatureTable:
    table = FeatureTable.empty(len(values), values.shape[1], DTYPES[dtype])
    table.write(0, values)
    return table


def _within_pair_limit(values: Tensor) -> FeatureTable:
    """Scales to int8 so that no adjacent pair sums to more than 128, which avoids saturation."""
    sums = values[:, ::2] + values[:, 1::2]
    scales = torch.cat([values, sums], 1).abs().amax(1).clamp_min(1e-30) / 127
    return FeatureTable((values / scales[:, None]).round().to(torch.int8), scales)


def _as_words(table: FeatureTable, operand: str) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each row's words, scale and offset, as int32. The offset cancels uint8's 128."""
    scales = torch.ones(len(table)).float()
    offsets = torch.zeros(len(table), dtype=torch.int32)
    if operand == "fp32":
        held = table.decoded()
    elif table.scales is None:
        held = table.rows
    else:
        held = table.rows.to(torch.int16 if operand == "int16" else torch.int8)
        scales = table.scales
    if operand == "uint8":
        offsets = -128 * table.rows.sum(1, dtype=torch.int32)
    return held.view(torch.int32), scales.view(torch.int32), offsets


class BalancedTerm(NamedTuple):
    term: Term
    """Has the columns' spreads in its weights."""
    shifts: Tensor | None = None
    """A target adds these to its outputs, times the sum of its edges' weights."""
    score_shifts: Tensor | None = None
    """Every edge adds these to its heads' scores, before the leaky ReLU."""


def over_balanced_rows(term: Term, source: Columns | None, target: Columns | None) -> BalancedTerm:
    """The centres stay out of the weights, where a narrow number format would round them."""
    if not (source or target):
        return BalancedTerm(term)
    exact: Term = map_tensors(term, Tensor.double)
    shifts = exact.weights @ source.centres.double() if source else None
    balanced = exact._replace(weights=_spread(exact.weights, source))
    score_shifts = None
    if attention := exact.attention:
        ends = zip(exact.score_vectors(), (source, target), strict=True)
        score_shifts = sum(vectors @ end.centres.double() for vectors, end in ends if end)
        attention = attention._replace(target_weights=_spread(exact.target_weights, target))
        balanced = balanced._replace(attention=attention)
    return BalancedTerm(*map_tensors((balanced, shifts, score_shifts), Tensor.float))


def arranged_queries(update: Update, keys: RowLayout, columns: Columns | None) -> Update:
    """Lays out each head's query as the keys are stored. The softmax cancels their centres."""

    def arranged(values: Tensor) -> Tensor:
        by_head = _spread(values.unflatten(-1, (update.heads, -1)), columns)
        return keys.arranged(by_head).flatten(-2)

    terms = [term._replace(weights=arranged(term.weights.T).T) for term in update.terms]
    return update._replace(terms=terms, bias=arranged(update.bias))


def _spread(weights: Any, columns: Columns | None) -> Any:
    if columns and isinstance(weights, Copy):
        return columns.spreads[weights.columns] * weights
    return weights * columns.spreads if columns else weights
