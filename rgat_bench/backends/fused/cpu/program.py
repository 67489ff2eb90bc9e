"""Compiles a model's stages for one engine: the packed weights, and the kernels of each term."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.backends.fused.cpu.engines import LINE, Engine
from rgat_bench.backends.fused.cpu.kernels import attention, outputs, rowwise, sums
from rgat_bench.backends.fused.cpu.kernels.attention import QUAD
from rgat_bench.backends.fused.cpu.kernels.compiling import compile_kernel
from rgat_bench.backends.fused.cpu.memory import Arena, Limits
from rgat_bench.backends.fused.cpu.packing import RowLayout, pack_product, pack_vectors
from rgat_bench.backends.fused.cpu.records import CompiledTerm, Epilogue
from rgat_bench.graph.features import Columns
from rgat_bench.graph.topology import Relation
from rgat_bench.models.balanced import over_balanced_rows
from rgat_bench.models.layers import Aggregator
from rgat_bench.models.rowwise import RowOperation, without_last_relu
from rgat_bench.models.stages import Reading, Stage, Table, hops_needed
from rgat_bench.models.widths import round_up, widened

_TASK_SUM_BYTES = 800 << 10  # so that a task's sums stay in the L2 cache


class EdgeKind(NamedTuple):
    """Terms of one kind share a batch's edges."""

    relation: Relation
    self_loops: bool
    is_normalised: bool


class CompiledReading(NamedTuple):
    term: CompiledTerm
    source: Table
    target: Table
    edges: EdgeKind | None


class CompiledStage(NamedTuple):
    node_type: str
    hops: int
    readings: list[CompiledReading]
    layout: RowLayout
    epilogue: Epilogue
    plain_epilogue: Epilogue
    """Stores projected rows, with no bias or activation."""
    max_task_targets: int


class Program:
    def __init__(
        self,
        stages: list[Stage],
        features: Mapping[str, RowLayout],
        engine: Engine,
        fp32_engine: Engine,
        balancing: Mapping[Table, Columns] = {},
    ) -> None:
        """`balancing` has the centres and spreads of the features that are balanced."""
        self._columns = balancing
        self.engine, self._arena = engine, Arena()
        self._layouts: dict[Table, RowLayout] = {name: features[name] for name in features}
        self.stages: list[CompiledStage] = []
        self.term_relations: list[Relation | None] = []
        self.stage_names = [_name_of(stage, hops_needed(stages)) for stage in stages]
        for number, stage in enumerate(stages):
            # What follows the last messages is little work and decides the class, so it is fp32.
            own_engine = engine if stage.hops or stage.passes_messages else fp32_engine
            self.stages.append(self._compile_stage(own_engine, stage))
            self._layouts[number] = self.stages[-1].layout
        self.levels = _levels(stages)
        columns = np.flatnonzero(self.stages[-1].layout.columns.numpy() >= 0)
        is_prefix = columns[-1] == len(columns) - 1
        self.logit_columns = slice(len(columns)) if is_prefix else columns
        """Selects the logits from the padded rows that the last stage writes."""

    def limits(self, degree: int) -> Limits:
        products = [reading.term.product for stage in self.stages for reading in stage.readings]
        return Limits(
            tile_bytes=max(round_up(p.heads, QUAD) * p.tile_rows * p.tile_stride for p in products),
            tile_rows=max(p.tile_rows for p in products),
            heads=max(p.heads for p in products),
            input_width=max(p.tile_stride for p in products),
            output_width=max(s.layout.width for s in self.stages),
            sum_bytes=max(s.max_task_targets * sum_stride(s.layout.width) for s in self.stages),
            degree=degree + 1,  # a self-loop may be added
        )

    def _compile_stage(self, engine: Engine, stage: Stage) -> CompiledStage:
        row_format = engine.hidden_format if stage.hops else "fp32"
        layout = RowLayout.of_outputs(row_format, len(stage.bias), stage.heads, engine)
        plain = layout._replace(row_format=engine.hidden_format)
        blocks = max(1, _TASK_SUM_BYTES // sum_stride(layout.width) // engine.block_rows)
        return CompiledStage(
            stage.node_type,
            stage.hops,
            [
                self._compile_reading(engine, reading, stage.heads, layout)
                for reading in stage.readings
            ],
            layout,
            self._compile_epilogue(engine, layout, stage.bias, stage.operations),
            self._compile_epilogue(engine, plain, torch.zeros_like(stage.bias), ()),
            blocks * engine.block_rows,
        )

    def _compile_epilogue(
        self,
        engine: Engine,
        layout: RowLayout,
        bias: torch.Tensor,
        operations: tuple[RowOperation, ...],
    ) -> Epilogue:
        """The kernel that stores the rows adds a bias and applies a leaky ReLU at no cost."""
        operations, slope = without_last_relu(operations)
        if operations:
            operations, bias = (RowOperation("affine", 1.0, bias), *operations), 0 * bias
        listed = []
        for name, first, second in operations:
            ones = torch.ones_like(bias)
            constants = layout.arranged(torch.stack([ones, ones * first, ones * second]).float())
            kernel = compile_kernel(rowwise.operate, engine, name)
            listed += [kernel.address, self._arena.store(constants)]
        return Epilogue(
            compile_kernel(outputs.finish, engine, layout.row_format).address,
            self._arena.store(layout.arranged(bias)),
            self._store_float(slope),
            self._arena.store(torch.tensor(listed)) if listed else 0,
            len(operations),
        )

    def _compile_reading(
        self, engine: Engine, reading: Reading, heads: int, layout: RowLayout
    ) -> CompiledReading:
        def kernel(write: Callable[..., None], *constants: object) -> int:
            return compile_kernel(write, engine, *constants).address

        balancing = self._columns.get(reading.source), self._columns.get(reading.target)
        (term, shifts, score_shifts), edges = over_balanced_rows(reading.term, *balancing), None
        source, target = self._layouts[reading.source], self._layouts[reading.target]
        self.term_relations.append(term.relation)
        compiled = CompiledTerm(
            number=len(self.term_relations) - 1,
            aggregator=term.aggregator,
            product=pack_product(engine, term.weights, heads, source, self._arena),
            mix_one=kernel(sums.mix, source.row_format, 1),
            add_projected=kernel(sums.add_projected) if term.relation else 0,
            shifts=0 if shifts is None else self._arena.store(layout.arranged(shifts)),
        )
        if term.attention:
            source_vectors, target_vectors = term.score_vectors()
            compiled = compiled._replace(
                mix_quad=kernel(sums.mix, source.row_format, QUAD),
                source_scorer=pack_vectors(engine, source_vectors, source, self._arena),
                target_scorer=pack_vectors(engine, target_vectors, target, self._arena),
                softmax=kernel(attention.softmax),
                slope=self._store_float(term.attention.slope),
            )
        if score_shifts is not None:
            padded = widened(score_shifts, round_up(heads, QUAD))
            compiled = compiled._replace(score_shifts=self._arena.store(padded))
        if term.relation:
            is_normalised = term.aggregator == Aggregator.NORMALISED
            edges = EdgeKind(term.relation, reading.self_loops, is_normalised)
        return CompiledReading(compiled, reading.source, reading.target, edges)

    def _store_float(self, value: float) -> int:
        return self._arena.store(torch.tensor([value], dtype=torch.float32))


def sum_stride(width: int) -> int:
    """One spare line keeps the rows of sums out of each other's cache sets."""
    return 4 * width + LINE


def _name_of(stage: Stage, layers: int) -> str:
    kind = f"layer {layers - 1 - stage.hops}" if stage.passes_messages else "linear"
    return f"{kind}: {stage.node_type}"


def _levels(stages: list[Stage]) -> list[list[int]]:
    """Groups the stages' numbers, so that each group reads only what earlier groups wrote."""
    depths: dict[Table, int] = {}
    for number, stage in enumerate(stages):
        tables = (table for r in stage.readings for table in (r.source, r.target))
        depths[number] = 1 + max((depths.get(table, -1) for table in tables), default=-1)
    count = 1 + max(depths.values())
    return [[n for n in range(len(stages)) if depths[n] == depth] for depth in range(count)]
