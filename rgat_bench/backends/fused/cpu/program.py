"""Compiles a network for one instruction set: the packed weights, and the kernels of each term."""

from collections.abc import Mapping
from itertools import groupby

import torch

from rgat_bench.backends.fused.cpu.chains import Chain, chains_of
from rgat_bench.backends.fused.cpu.edge_packing import EdgePacker
from rgat_bench.backends.fused.cpu.instruction_sets import CHUNK, VALUE_BYTES, InstructionSet
from rgat_bench.backends.fused.cpu.kernels import rowwise
from rgat_bench.backends.fused.cpu.kernels.attention import HEAD_GROUP
from rgat_bench.backends.fused.cpu.kernels.compiling import compile_kernel
from rgat_bench.backends.fused.cpu.memory import Arena, Limits, sum_stride
from rgat_bench.backends.fused.cpu.packing import RowLayout, arranged_queries
from rgat_bench.backends.fused.cpu.records import (
    NONE,
    CompiledNetwork,
    CompiledTerm,
    CompiledUpdate,
    Epilogue,
    RowShape,
)
from rgat_bench.backends.fused.cpu.terms import Operand, TermCompiler
from rgat_bench.backends.widths import round_up
from rgat_bench.graph.features import FeatureTable, dtype_name
from rgat_bench.graph.topology import Graph
from rgat_bench.network.description import Aggregator, Table, Term, Update
from rgat_bench.network.planning import PlannedUpdate
from rgat_bench.network.rowwise import RowOperation

_TASK_SUM_BYTES = 400 << 10  # so that a task's sums stay in the L2 cache
_LOGIT_BLOCK = 384  # a wider classifier is cut up, so that threads can share one seed's product


class Program:
    """Node types and relations are numbered in the graph's order, and tables after the inputs."""

    def __init__(
        self,
        planned: list[PlannedUpdate],
        given: Mapping[Table, FeatureTable],
        graph: Graph,
        isa: InstructionSet,
        fp32_isa: InstructionSet,
    ) -> None:
        self.isa = isa
        self._fp32_isa = fp32_isa
        self._arena = Arena()
        self._types = list(graph.node_counts)
        self._relations = list(graph.adjacency)
        self._edges = EdgePacker(graph, self._arena)
        self._columns = {name: table.columns for name, table in given.items()}
        self._numbers = {name: number for number, name in enumerate(given)}
        self._layouts = {
            name: RowLayout.of_features(dtype_name(table.rows.dtype), table.width)
            for name, table in given.items()
        }
        planned = self._with_queries_arranged(planned)
        self.table_names = [table.node_type for table in given]
        self.term_names = list[str]()
        self._terms: list[CompiledTerm] = []
        self.layers = [self._padding(planned, given)]
        self.last_readers: dict[int, int] = {}
        """Gives the number of the last layer that reads each table."""
        self._logits = planned[-1]
        chains = chains_of(planned, splits_logits=len(_logit_spans(self._logits.update)) > 1)
        for _, group in groupby(chains, lambda chain: chain[0].output.layer):
            self.layers.append([update for chain in group for update in self._chain(chain)])
        self.classes = len(planned[-1].update.bias)
        network = CompiledNetwork(
            updates=self._arena.store_records(CompiledUpdate, self.updates),
            layer_starts=self._arena.store(torch.tensor([0, *map(len, self.layers)]).cumsum(0)),
            layer_count=len(self.layers),
            table_count=len(self.table_names),
            classes=self.classes,
            block_rows=isa.block_rows,
            computed_hops=max(update.hops for update in self.updates),
        )
        self.address = self._arena.store_records(CompiledNetwork, [network])

    @property
    def updates(self) -> list[CompiledUpdate]:
        return [update for layer in self.layers for update in layer]

    def limits(self, degree: int) -> Limits:
        products = [term.product for term in self._terms]
        computed = [
            (u.max_task_targets, u.epilogue.shape.width) for u in self.updates if u.epilogue.kernel
        ]
        return Limits(
            tile_bytes=max(
                round_up(p.heads, HEAD_GROUP) * p.tile_rows * p.tile_stride for p in products
            ),
            tile_rows=max(p.tile_rows for p in products),
            heads=max(p.heads for p in products),
            input_width=max(p.tile_stride for p in products),
            output_width=max(width for _, width in computed),
            sum_bytes=max(targets * sum_stride.py_func(width) for targets, width in computed),
            degree=degree + 1,  # a self-loop may be added
            edge_width=max(
                max(term.edges.is_used, term.edges.feature_width) for term in self._terms
            ),
        )

    def _with_queries_arranged(self, planned: list[PlannedUpdate]) -> list[PlannedUpdate]:
        updates = {each.output: each.update for each in planned}
        for output, _, update in planned:
            for keys, queries in (t.tables(output) for t in update.terms if t.has_folded_keys):
                layout = self._layouts.get(keys) or RowLayout.of_outputs(
                    self.isa.hidden_format, len(updates[keys].bias), updates[keys].heads, self.isa
                )
                updates[queries] = arranged_queries(
                    updates[queries], layout, self._columns.get(keys)
                )
        return [each._replace(update=updates[each.output]) for each in planned]

    def _padding(
        self, planned: list[PlannedUpdate], features: Mapping[Table, FeatureTable]
    ) -> list[CompiledUpdate]:
        """Has each batch copy the features that are narrower than a chunk, and read the copies."""
        hops: dict[Table, int] = {}
        for each in planned:
            each.widen(hops)
        updates = []
        for table in (each for each in features if each in hops and features[each].width < CHUNK):
            padded = self._numbers[table]
            number = self._new_table(table, f"padding: {table.node_type}")
            epilogue = Epilogue(shape=_shape_of(self._layouts[table]))
            node_type = self._types.index(table.node_type)
            targets = _TASK_SUM_BYTES // CHUNK
            updates.append(
                CompiledUpdate(
                    table=number,
                    node_type=node_type,
                    hops=hops[table],
                    terms=0,
                    term_count=0,
                    epilogue=epilogue,
                    plain_epilogue=epilogue,
                    max_task_targets=targets,
                    padded_table=padded,
                )
            )
        return updates

    def _new_table(self, table: Table, name: str) -> int:
        self._numbers[table] = len(self.table_names)
        self.table_names.append(name)
        return self._numbers[table]

    def _chain(self, chain: Chain) -> list[CompiledUpdate]:
        *leaders, last = chain
        passing = [self._update(each)._replace(is_passed_on=1) for each in leaders]
        ends = self._logit_blocks(last) if last is self._logits else [self._update(last)]
        if not passing:
            return ends
        # The passed rows need as much of the cache as the sums do.
        fitting = min(update.max_task_targets for update in passing + ends)
        targets = min(fitting, round_up(fitting // 2, self.isa.block_rows))
        return [*passing, ends[0]._replace(leaders=len(passing), max_task_targets=targets)]

    def _logit_blocks(self, planned: PlannedUpdate) -> list[CompiledUpdate]:
        update = planned.update
        blocks = []
        for span in _logit_spans(update):
            terms = [term._replace(weights=term.weights[span]) for term in update.terms]
            part = update._replace(terms=terms, bias=update.bias[span])
            block = self._update(planned._replace(update=part))
            columns = (self._layouts[planned.output].columns >= 0).nonzero()[:, 0]
            listed = 0 if columns[-1] == len(columns) - 1 else self._arena.store(columns)
            blocks.append(
                block._replace(
                    first_logit=span.start, logit_count=len(columns), logit_columns=listed
                )
            )
        return blocks

    def _update(self, planned: PlannedUpdate) -> CompiledUpdate:
        output, hops, update = planned
        # What follows the last messages is little work and decides the class, so it is in fp32.
        isa = self.isa if hops or update.relations or update.heads > 1 else self._fp32_isa
        row_format = isa.hidden_format if hops else "fp32"
        layout = RowLayout.of_outputs(row_format, len(update.bias), update.heads, isa)
        plain = layout._replace(row_format=isa.hidden_format)
        terms = [self._term(isa, term, output, update.heads, plain) for term in update.terms]
        blocks = max(1, _TASK_SUM_BYTES // sum_stride.py_func(layout.width) // isa.block_rows)
        kind = f"layer {output.layer}" if update.relations else "linear"
        self._layouts[output] = layout
        return CompiledUpdate(
            table=self._new_table(output, f"{kind}: {output.node_type}"),
            node_type=self._types.index(output.node_type),
            hops=hops,
            terms=self._arena.store_records(CompiledTerm, terms),
            term_count=len(terms),
            epilogue=self._epilogue(isa, layout, update),
            plain_epilogue=self._epilogue(isa, plain, Update([], torch.zeros_like(update.bias))),
            max_task_targets=blocks * isa.block_rows,
        )

    def _epilogue(self, isa: InstructionSet, layout: RowLayout, update: Update) -> Epilogue:
        """The kernel that stores the rows adds a bias and applies a leaky ReLU at no cost."""
        operations, bias = update.operations, update.bias
        if operations:
            operations = (RowOperation("affine", 1.0, bias), *operations)
            bias = 0 * bias
        listed = []
        for name, first, second in operations:
            ones = torch.ones_like(bias)
            constants = layout.arranged(torch.stack([ones, ones * first, ones * second]).float())
            kernel = compile_kernel(rowwise.operate, isa, name)
            listed += [kernel.address, self._arena.store(constants)]
        return Epilogue(
            shape=_shape_of(layout),
            kernel=compile_kernel(rowwise.finish, isa, layout.row_format).address,
            bias=self._arena.store(layout.arranged(bias)),
            slope=self._arena.store_float(update.slope),
            operations=self._arena.store(torch.tensor(listed)) if listed else 0,
            operation_count=len(operations),
        )

    def _term(
        self, isa: InstructionSet, term: Term, output: Table, heads: int, projected: RowLayout
    ) -> CompiledTerm:
        tables = term.tables(output)
        source, target = (
            Operand(self._numbers[t], self._layouts[t], self._columns.get(t)) for t in tables
        )
        self.last_readers |= dict.fromkeys([source.number, target.number], len(self.layers))
        compiled = TermCompiler(isa, heads, projected, self._arena, self._edges).compile(
            term, source, target
        )
        relation = self._relations.index(term.relation) if term.relation else NONE
        self._terms.append(compiled._replace(number=len(self._terms), relation=relation))
        self.term_names.append(str(term.relation or "own rows"))
        return self._terms[-1]


def _logit_spans(update: Update) -> list[slice]:
    is_sum = all(term.aggregator == Aggregator.OWN for term in update.terms)
    is_plain = is_sum and not update.operations and update.heads == 1
    step = _LOGIT_BLOCK if is_plain else len(update.bias)
    return [slice(first, first + step) for first in range(0, len(update.bias), step)]


def _shape_of(layout: RowLayout) -> RowShape:
    row_bytes = layout.width * VALUE_BYTES[layout.row_format]
    return RowShape(width=layout.width, row_bytes=row_bytes, has_scales=layout.row_format == "int8")
