"""Compiles one term for an instruction set: it packs the weights, and chooses the kernels."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rgat_bench.backends.fused.cpu.edge_packing import EdgePacker
from rgat_bench.backends.fused.cpu.instruction_sets import LINE, VALUE_BYTES, InstructionSet
from rgat_bench.backends.fused.cpu.kernels import attention, sums
from rgat_bench.backends.fused.cpu.kernels.attention import HEAD_GROUP
from rgat_bench.backends.fused.cpu.kernels.compiling import compile_kernel
from rgat_bench.backends.fused.cpu.memory import Arena
from rgat_bench.backends.fused.cpu.packing import (
    RowLayout,
    no_product,
    over_balanced_rows,
    pack_copy,
    pack_product,
    pack_vectors,
)
from rgat_bench.backends.fused.cpu.records import NONE, CompiledTerm, Costs, Lookup, Matcher
from rgat_bench.backends.fused.cpu.tiles import AGGREGATORS
from rgat_bench.backends.widths import round_up, widened
from rgat_bench.graph.features import Columns
from rgat_bench.network.copies import Copy
from rgat_bench.network.description import Aggregator, Matching, Term, copied_scale

_PANELS_AT_ONCE = 4
_BYTES_PER_CYCLE, _CYCLES_PER_EDGE = 16, 8
_JOINS = {Aggregator.TIMES: "times", Aggregator.AT_LEAST: "at_least"}


class Operand(NamedTuple):
    """Describes a table that a term reads."""

    number: int
    layout: RowLayout
    columns: Columns | None


class TermCompiler(NamedTuple):
    """Serves the terms of one update, whose sums are laid out as `projected` is."""

    isa: InstructionSet
    heads: int
    projected: RowLayout
    arena: Arena
    edges: EdgePacker

    def compile(self, given: Term, source: Operand, target: Operand) -> CompiledTerm:
        """The caller numbers the term and its relation."""
        term, shifts, score_shifts = over_balanced_rows(given, source.columns, target.columns)
        if term.matching and (bias := term.matching.value_bias) is not None:
            shifts = bias if shifts is None else shifts + bias
        is_alike = not source.columns and torch.equal(source.layout.columns, self.projected.columns)
        scale = copied_scale(term) if is_alike else None
        is_lookup = term.aggregator == Aggregator.LOOKUP
        is_projected = bool(scale or is_lookup or (term.matching and not term.has_folded_keys))
        assert is_projected or term.aggregator not in _JOINS
        if is_projected:
            product = no_product(self.isa, len(term.weights), self.heads)
            added_format = "fp32" if is_lookup else source.layout.row_format
        elif isinstance(copy := term.weights, Copy):
            product = pack_copy(
                self.isa, copy, self.heads, source.layout, self.projected, self.arena
            )
            added_format = self.isa.hidden_format
        else:
            product = pack_product(self.isa, term.weights, self.heads, source.layout, self.arena)
            added_format = self.isa.hidden_format
        panels = math.gcd(product.head_width // self.isa.panel_columns, _PANELS_AT_ONCE)
        adding = added_format, _JOINS.get(term.aggregator, "add"), term.reads_targets, panels
        width = self.heads * product.head_width
        compiled = CompiledTerm(
            number=0,
            aggregator=AGGREGATORS[term.aggregator],
            source_table=source.number,
            target_table=target.number,
            relation=NONE,
            self_loops=term.self_loops,
            costs=self._costs(term, source.layout, is_projected),
            product=product,
            mix_one=0 if is_projected else self._mixing(term, source.layout),
            mix_group=self._kernel(sums.mix, source.layout.row_format, HEAD_GROUP, 1)
            if term.reads_targets and not is_projected
            else 0,
            add_projected=self._kernel(sums.add_projected, *adding)
            if term.relation or is_projected
            else 0,
            scale=self.arena.store_float(scale or 1),
            edges=self.edges.pack(
                term,
                self._by_head
                if term.attention
                else lambda w: self.projected.arranged(w)[:, :width],
            ),
            is_projected=is_projected,
            # Rows are summed in integers with weights that have no sign.
            must_project_first="int" in self.isa.arithmetic(source.layout.row_format)
            and self.edges.has_negative_weights(term),
            shifts=0 if shifts is None else self.arena.store(self.projected.arranged(shifts)),
            score_shifts=0
            if score_shifts is None
            else self.arena.store(self._by_head(score_shifts)),
        )
        if is_lookup:
            table = self.projected.arranged(term.weights.T)
            return compiled._replace(
                lookup=Lookup(
                    length=len(table),
                    address=self.arena.store(table),
                    row_bytes=table[0].nbytes,
                    column=term.column,
                )
            )
        if term.matching:
            return self._with_matching(compiled, term, term.matching, source.layout, target.layout)
        if not term.attention:
            return compiled
        source_vectors, target_vectors = term.score_vectors()
        return compiled._replace(
            source_scorer=pack_vectors(self.isa, source_vectors, source.layout, self.arena),
            target_scorer=pack_vectors(self.isa, target_vectors, target.layout, self.arena),
            softmax=self._kernel(attention.softmax),
            slope=self.arena.store_float(term.attention.slope),
        )

    def _with_matching(
        self,
        compiled: CompiledTerm,
        term: Term,
        matching: Matching,
        keys: RowLayout,
        queries: RowLayout,
    ) -> CompiledTerm:
        """The softmax gets finished scores, so it adds zeros to them and has a slope of one."""
        outputs, inputs = term.weights.shape
        key_width = keys.width if term.has_folded_keys else compiled.product.head_width
        key_bytes = self.heads * key_width * VALUE_BYTES[keys.row_format]
        is_additive = matching.vectors is not None
        has_features = bool(term.edges.features)
        vectors = torch.zeros(outputs) if matching.vectors is None else matching.vectors.flatten()
        formats = keys.row_format, queries.row_format
        matcher = Matcher(
            kernel=self._kernel(
                attention.match, *formats, is_additive, has_features, term.has_folded_keys
            ),
            key_width=key_width,
            vectors=self.arena.store(self.projected.arranged(vectors)),
            slope=self.arena.store_float(matching.slope),
            value_bytes=key_bytes if inputs > outputs else 0,
            shares_softmax=matching.shares_softmax,
        )
        return compiled._replace(
            matcher=matcher,
            softmax=self._kernel(attention.softmax),
            slope=self.arena.store_float(1),
            score_shifts=self.arena.store(torch.zeros(LINE)),
        )

    def _mixing(self, term: Term, source: RowLayout) -> int:
        if term.aggregator == Aggregator.MAX:
            return self._kernel(sums.largest, source.row_format)
        return self._kernel(
            sums.mix, source.row_format, 1, sums.pieces_at_once(self.isa, source.width)
        )

    def _by_head(self, values: Tensor) -> Tensor:
        return widened(values, round_up(self.heads, HEAD_GROUP))

    def _kernel(self, write: Callable[..., None], *constants: object) -> int:
        return compile_kernel(write, self.isa, *constants).address

    def _costs(self, term: Term, source: RowLayout, is_projected: bool) -> Costs:
        """Only the ratios matter: they choose the order of the products, and the tasks' size."""
        isa = self.isa
        out = self.projected
        is_copy = isinstance(term.weights, Copy) and not is_projected
        weights = 0 if is_projected or is_copy else source.width * out.width
        vector_rate = 8 * isa.lanes // VALUE_BYTES[isa.arithmetic(source.row_format)]
        by_heads = round_up(self.heads, HEAD_GROUP) * source.width // vector_rate
        attending = by_heads if term.attention else 0
        reading, reading_projected = (
            e.width * VALUE_BYTES[e.row_format] // _BYTES_PER_CYCLE for e in (source, out)
        )
        matching = 2 * reading if term.matching else 0
        return Costs(
            weights=weights * VALUE_BYTES[isa.operand] // _BYTES_PER_CYCLE,
            row=2 * out.width // isa.lanes if is_copy else weights // isa.products_per_cycle,
            edge=_CYCLES_PER_EDGE + reading + (3 * by_heads if term.has_folded_keys else attending),
            scoring=attending,
            projected_edge=_CYCLES_PER_EDGE
            + reading_projected
            + out.width // (2 * isa.lanes)
            + matching,
        )
