"""Compiles a network for one instruction set: the packed weights, and the kernels of each term."""

from collections.abc import Callable, Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.backends.fused.cpu.instruction_sets import LINE, InstructionSet
from rgat_bench.backends.fused.cpu.kernels import attention, rowwise, sums
from rgat_bench.backends.fused.cpu.kernels.attention import HEAD_GROUP
from rgat_bench.backends.fused.cpu.kernels.compiling import compile_kernel
from rgat_bench.backends.fused.cpu.memory import Arena, Limits
from rgat_bench.backends.fused.cpu.packing import (
    RowLayout,
    over_balanced_rows,
    pack_product,
    pack_vectors,
)
from rgat_bench.backends.fused.cpu.records import CompiledTerm, Epilogue
from rgat_bench.backends.fused.cpu.tiles import AGGREGATORS
from rgat_bench.backends.widths import round_up, widened
from rgat_bench.graph.features import Columns
from rgat_bench.graph.topology import Relation
from rgat_bench.network.description import FEATURES, Aggregator, Table, Term, Update
from rgat_bench.network.planning import PlannedUpdate
from rgat_bench.network.rowwise import RowOperation

_TASK_SUM_BYTES = 800 << 10  # so that a task's sums stay in the L2 cache


class EdgeKind(NamedTuple):
    """Terms of one kind share a batch's edges."""

    relation: Relation
    self_loops: bool
    is_normalised: bool


class WiredTerm(NamedTuple):
    """Says which tables and edges a compiled term reads."""

    term: CompiledTerm
    source: Table
    target: Table
    edges: EdgeKind | None


class CompiledUpdate(NamedTuple):
    output: Table
    hops: int
    terms: list[WiredTerm]
    layout: RowLayout
    epilogue: Epilogue
    plain_epilogue: Epilogue
    """Stores projected rows, with no bias or activation."""
    max_task_targets: int

    @property
    def name(self) -> str:
        passes_messages = any(term.edges for term in self.terms)
        kind = f"layer {self.output.layer}" if passes_messages else "linear"
        return f"{kind}: {self.output.node_type}"


class Program:
    def __init__(
        self,
        planned: list[PlannedUpdate],
        features: Mapping[str, RowLayout],
        isa: InstructionSet,
        fp32_isa: InstructionSet,
        balancing: Mapping[str, Columns],
    ) -> None:
        """`balancing` has the centres and spreads of the features that are balanced."""
        self._columns = {Table(FEATURES, name): columns for name, columns in balancing.items()}
        self.isa, self._arena = isa, Arena()
        self._layouts = {Table(FEATURES, name): layout for name, layout in features.items()}
        self.updates: list[CompiledUpdate] = []
        self.term_relations: list[Relation | None] = []
        for output, hops, update in planned:
            # What follows the last messages is little work and decides the class, so it is fp32.
            own = isa if hops or update.relations else fp32_isa
            self.updates.append(self._compile_update(own, output, hops, update))
            self._layouts[output] = self.updates[-1].layout
        by_layer = groupby(range(len(planned)), lambda number: planned[number].output.layer)
        self.layers = [list(numbers) for _, numbers in by_layer]
        """Groups the updates' numbers, so that each group reads only what earlier groups wrote."""
        columns = np.flatnonzero(self.updates[-1].layout.columns.numpy() >= 0)
        is_prefix = columns[-1] == len(columns) - 1
        self.logit_columns = slice(len(columns)) if is_prefix else columns
        """Selects the logits from the padded rows that the last update writes."""

    def limits(self, degree: int) -> Limits:
        products = [wired.term.product for update in self.updates for wired in update.terms]
        return Limits(
            tile_bytes=max(
                round_up(p.heads, HEAD_GROUP) * p.tile_rows * p.tile_stride for p in products
            ),
            tile_rows=max(p.tile_rows for p in products),
            heads=max(p.heads for p in products),
            input_width=max(p.tile_stride for p in products),
            output_width=max(u.layout.width for u in self.updates),
            sum_bytes=max(u.max_task_targets * sum_stride(u.layout.width) for u in self.updates),
            degree=degree + 1,  # a self-loop may be added
        )

    def _compile_update(
        self, isa: InstructionSet, output: Table, hops: int, update: Update
    ) -> CompiledUpdate:
        row_format = isa.hidden_format if hops else "fp32"
        layout = RowLayout.of_outputs(row_format, len(update.bias), update.heads, isa)
        plain = layout._replace(row_format=isa.hidden_format)
        blocks = max(1, _TASK_SUM_BYTES // sum_stride(layout.width) // isa.block_rows)
        return CompiledUpdate(
            output,
            hops,
            [self._compile_term(isa, t, output, update.heads, layout) for t in update.terms],
            layout,
            self._compile_epilogue(isa, layout, update),
            self._compile_epilogue(isa, plain, Update([], torch.zeros_like(update.bias))),
            blocks * isa.block_rows,
        )

    def _compile_epilogue(self, isa: InstructionSet, layout: RowLayout, update: Update) -> Epilogue:
        """The kernel that stores the rows adds a bias and applies a leaky ReLU at no cost."""
        operations, bias = update.operations, update.bias
        if operations:
            operations, bias = (RowOperation("affine", 1.0, bias), *operations), 0 * bias
        listed = []
        for name, first, second in operations:
            ones = torch.ones_like(bias)
            constants = layout.arranged(torch.stack([ones, ones * first, ones * second]).float())
            kernel = compile_kernel(rowwise.operate, isa, name)
            listed += [kernel.address, self._arena.store(constants)]
        return Epilogue(
            compile_kernel(rowwise.finish, isa, layout.row_format).address,
            self._arena.store(layout.arranged(bias)),
            self._store_float(update.slope),
            self._arena.store(torch.tensor(listed)) if listed else 0,
            len(operations),
        )

    def _compile_term(
        self, isa: InstructionSet, given: Term, output: Table, heads: int, layout: RowLayout
    ) -> WiredTerm:
        def kernel(write: Callable[..., None], *constants: object) -> int:
            return compile_kernel(write, isa, *constants).address

        tables, edges = given.tables(output), None
        term, shifts, score_shifts = over_balanced_rows(given, *map(self._columns.get, tables))
        source, target = (self._layouts[table] for table in tables)
        self.term_relations.append(term.relation)
        compiled = CompiledTerm(
            number=len(self.term_relations) - 1,
            aggregator=AGGREGATORS[term.aggregator],
            product=pack_product(isa, term.weights, heads, source, self._arena),
            mix_one=kernel(sums.mix, source.row_format, 1),
            add_projected=kernel(sums.add_projected) if term.relation else 0,
            shifts=0 if shifts is None else self._arena.store(layout.arranged(shifts)),
        )
        if term.attention:
            source_vectors, target_vectors = term.score_vectors()
            compiled = compiled._replace(
                mix_group=kernel(sums.mix, source.row_format, HEAD_GROUP),
                source_scorer=pack_vectors(isa, source_vectors, source, self._arena),
                target_scorer=pack_vectors(isa, target_vectors, target, self._arena),
                softmax=kernel(attention.softmax),
                slope=self._store_float(term.attention.slope),
            )
        if score_shifts is not None:
            padded = widened(score_shifts, round_up(heads, HEAD_GROUP))
            compiled = compiled._replace(score_shifts=self._arena.store(padded))
        if term.relation:
            is_normalised = term.aggregator == Aggregator.NORMALISED
            edges = EdgeKind(term.relation, term.self_loops, is_normalised)
        return WiredTerm(compiled, *tables, edges)

    def _store_float(self, value: float) -> int:
        return self._arena.store(torch.tensor([value], dtype=torch.float32))


def sum_stride(width: int) -> int:
    """One spare line keeps the rows of sums out of each other's cache sets."""
    return 4 * width + LINE
