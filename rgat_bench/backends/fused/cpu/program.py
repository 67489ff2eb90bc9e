"""Compiles a network for one engine: its packed weights, and the kernels that each term calls."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.backends.fused.cpu.engines import LINE, Engine
from rgat_bench.backends.fused.cpu.kernels import attention, outputs, sums
from rgat_bench.backends.fused.cpu.kernels.attention import QUAD
from rgat_bench.backends.fused.cpu.kernels.compiling import compile_kernel
from rgat_bench.backends.fused.cpu.memory import Arena, Limits
from rgat_bench.backends.fused.cpu.packing import RowLayout, pack_product, pack_vectors
from rgat_bench.backends.fused.cpu.records import CompiledTerm, Epilogue
from rgat_bench.graph.topology import Relation
from rgat_bench.models.layers import NO_ACTIVATION, Network, Term, Update
from rgat_bench.models.widths import round_up

_TASK_SUM_BYTES = 800 << 10  # so that a task's sums stay in the L2 cache


class CompiledUpdate(NamedTuple):
    terms: list[tuple[Relation | None, CompiledTerm]]
    layout: RowLayout
    epilogue: Epilogue
    plain_epilogue: Epilogue
    """Stores projected rows, with no bias or activation."""
    max_task_targets: int


class Program:
    def __init__(
        self,
        network: Network,
        features: Mapping[str, RowLayout],
        seed_type: str,
        engine: Engine,
        fp32_engine: Engine,
    ) -> None:
        self.engine, self.seed_type, self._arena = engine, seed_type, Arena()
        self.layers: list[dict[str, CompiledUpdate]] = []
        inputs = features
        for layer in network.layers[:-1]:
            self.layers.append(
                {
                    n: self._compile_update(engine, layer[n], n, inputs, engine.hidden_format)
                    for n in layer
                }
            )
            inputs = {name: update.layout for name, update in self.layers[-1].items()}
        last = self._compile_update(
            engine, network.layers[-1][seed_type], seed_type, inputs, "fp32"
        )
        self.layers.append({seed_type: last})
        self.classifier = None
        if classifier := network.classifier:
            inputs = {seed_type: last.layout}
            self.classifier = last = self._compile_update(
                fp32_engine, classifier, seed_type, inputs, "fp32"
            )
        columns = np.flatnonzero(last.layout.columns.numpy() >= 0)
        is_prefix = columns[-1] == len(columns) - 1
        self.logit_columns = slice(len(columns)) if is_prefix else columns
        """Selects the logits from the padded rows that the last update writes."""

    def limits(self, degree: int) -> Limits:
        updates = [update for layer in self.layers for update in layer.values()]
        updates += [self.classifier] if self.classifier else []
        products = [compiled.product for update in updates for _, compiled in update.terms]
        return Limits(
            tile_bytes=max(round_up(p.heads, QUAD) * p.tile_rows * p.tile_stride for p in products),
            tile_rows=max(p.tile_rows for p in products),
            heads=max(p.heads for p in products),
            input_width=max(p.tile_stride for p in products),
            output_width=max(u.layout.width for u in updates),
            sum_bytes=max(u.max_task_targets * sum_stride(u.layout.width) for u in updates),
            degree=degree,
        )

    def _compile_update(
        self,
        engine: Engine,
        update: Update,
        node_type: str,
        inputs: Mapping[str, RowLayout],
        row_format: str,
    ) -> CompiledUpdate:
        layout = RowLayout.of_outputs(row_format, len(update.bias), update.heads, engine)

        def epilogue(stored: str, bias: torch.Tensor, slope: float) -> Epilogue:
            kernel = compile_kernel(outputs.finish, engine, stored).address
            return Epilogue(
                kernel, self._arena.store(layout.arranged(bias)), self._store_float(slope)
            )

        terms = [
            (term.relation, self._compile_term(engine, term, update.heads, inputs, node_type))
            for term in update.terms
        ]
        blocks = max(1, _TASK_SUM_BYTES // sum_stride(layout.width) // engine.block_rows)
        return CompiledUpdate(
            terms,
            layout,
            epilogue(row_format, update.bias, update.slope),
            epilogue(engine.hidden_format, torch.zeros_like(update.bias), NO_ACTIVATION),
            blocks * engine.block_rows,
        )

    def _compile_term(
        self, engine: Engine, term: Term, heads: int, inputs: Mapping[str, RowLayout], target: str
    ) -> CompiledTerm:
        def kernel(write: Callable[..., None], *constants: object) -> int:
            return compile_kernel(write, engine, *constants).address

        source = inputs[term.relation.source if term.relation else target]
        compiled = CompiledTerm(
            aggregator=term.aggregator,
            product=pack_product(engine, term.weights, heads, source, self._arena),
            mix_one=kernel(sums.mix, source.row_format, 1),
            add_projected=kernel(sums.add_projected) if term.relation else 0,
        )
        if not term.attention:
            return compiled
        source_vectors, target_vectors = term.score_vectors()
        return compiled._replace(
            mix_quad=kernel(sums.mix, source.row_format, QUAD),
            source_scorer=pack_vectors(engine, source_vectors, source, self._arena),
            target_scorer=pack_vectors(engine, target_vectors, inputs[target], self._arena),
            softmax=kernel(attention.softmax),
            slope=self._store_float(term.attention.slope),
        )

    def _store_float(self, value: float) -> int:
        return self._arena.store(torch.tensor([value], dtype=torch.float32))


def sum_stride(width: int) -> int:
    """One spare line keeps the rows of sums out of each other's cache sets."""
    return 4 * width + LINE
