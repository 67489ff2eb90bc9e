"""Cuts one batch into the tasks that the threads take."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rgat_bench.backends.fused.cpu.kernels.attention import HEAD_GROUP
from rgat_bench.backends.fused.cpu.memory import Workspace
from rgat_bench.backends.fused.cpu.program import CompiledUpdate, EdgeKind, Program, sum_stride
from rgat_bench.backends.fused.cpu.records import (
    BoundTerm,
    Epilogue,
    Rows,
    Task,
    address_of,
    records,
)
from rgat_bench.backends.fused.cpu.tiles import AGGREGATORS
from rgat_bench.backends.fused.plan import MIN_SAVED_ROWS, sources_to_project_first
from rgat_bench.backends.widths import round_up
from rgat_bench.network.description import FEATURES, Aggregator, Table
from rgat_bench.network.edges import WeightedEdges, edges_for
from rgat_bench.sampling.subgraph import Subgraph

_TASKS_PER_THREAD = 2


class Senders(NamedTuple):
    """A relation's distinct sources, where they are few enough to be projected first."""

    rows: np.ndarray
    """Their rows in the table that the term reads."""
    places: np.ndarray
    """Maps each source node to its index in `rows`."""


class Batch(NamedTuple):
    subgraph: Subgraph
    edges: dict[EdgeKind, WeightedEdges]
    senders: dict[tuple[int, int], Senders]
    """Is keyed by the number of an update and that of its term."""


def prepare_batch(program: Program, subgraph: Subgraph) -> Batch:
    """Does all that must read every edge, like sampling, before the threads take the batch."""
    kinds = {wired.edges for update in program.updates for wired in update.terms}
    batch = Batch(subgraph, {kind: edges_for(subgraph, *kind) for kind in kinds if kind}, {})
    for number, update in enumerate(program.updates):
        if (targets := subgraph.reached[update.output.node_type][update.hops]) <= MIN_SAVED_ROWS:
            continue
        for place, (_, table, _, kind) in enumerate(update.terms):
            if not kind:
                continue
            sources = subgraph.reached[kind.relation.source][update.hops + 1]
            nodes, places = sources_to_project_first(*batch.edges[kind].adjacency, targets, sources)
            if len(nodes):
                rows = subgraph.nodes[table.node_type][nodes] if table.layer == FEATURES else nodes
                batch.senders[number, place] = Senders(rows, places)
    return batch


class _Output(NamedTuple):
    """Describes one table of rows that a phase must compute."""

    terms: list[BoundTerm]
    targets: int
    epilogue: Epilogue
    rows: Rows
    max_task_targets: int
    update: int


class BatchTasks:
    """The tasks come in phases, and a phase reads what the earlier ones wrote.

    They point into the batch and the workspace, which must outlive them.
    """

    def __init__(
        self,
        program: Program,
        features: Mapping[str, Rows],
        batch: Batch,
        workspace: Workspace,
        threads: int,
    ) -> None:
        self.program, self._batch = program, batch
        self._workspace, self._threads = workspace, threads
        self._edges = {
            kind: (*map(address_of, adjacency), address_of(weights))
            for kind, (adjacency, weights) in batch.edges.items()
        }
        self._tables: dict[Table, Rows] = {
            Table(FEATURES, name): features[name]._replace(ids=address_of(ids))
            for name, ids in batch.subgraph.nodes.items()
        }
        self._terms: list[BoundTerm] = []
        self._tasks: list[Task] = []
        for layer in program.layers:
            projections: list[_Output] = []
            outputs = [self._output_of(number, projections) for number in layer]
            self._add_phase(projections)
            self._add_phase(outputs)
        self.terms, self.tasks = records(BoundTerm, self._terms), records(Task, self._tasks)

    def logits(self) -> np.ndarray:
        """Returns the logits, which are valid once the tasks are done."""
        return self._padded_logits[:, self.program.logit_columns]

    def _output_of(self, number: int, projections: list[_Output]) -> _Output:
        """Plans one update, and adds what must be projected before it to `projections`."""
        update = self.program.updates[number]
        count, terms = self._batch.subgraph.reached[update.output.node_type][update.hops], []
        for place, (term, source, target, kind) in enumerate(update.terms):
            if not count:
                break
            ends = self._tables[source], self._tables[target]
            if not kind:
                terms.append(BoundTerm(term, *ends))
            elif self._batch.edges[kind].adjacency.offsets[count]:
                bound = BoundTerm(term, *ends, *self._edges[kind])
                if (number, place) in self._batch.senders:
                    projection, bound = self._project_first((number, place), update, bound)
                    projections.append(projection)
                terms.append(bound)
        # Terms that add projected rows go last, when the targets' sums are in cache.
        terms.sort(key=lambda bound: bound.is_projected)
        if update is self.program.updates[-1]:
            rows = self._new_logits(count, update.layout.width)
        else:
            rows = self._workspace.rows(
                number, count, update.layout.width, update.layout.row_format
            )
        self._tables[update.output] = rows
        return _Output(terms, count, update.epilogue, rows, update.max_task_targets, number)

    def _project_first(
        self, key: tuple[int, int], update: CompiledUpdate, bound: BoundTerm
    ) -> tuple[_Output, BoundTerm]:
        """Splits a term in two: the projection of its senders, and their weighted sums."""
        senders, term, scores = self._batch.senders[key], bound.term, 0
        count, row_format = len(senders.rows), self.program.isa.hidden_format
        rows = self._workspace.rows(key, count, update.layout.width, row_format)
        if term.aggregator == AGGREGATORS[Aggregator.ATTENTION]:
            size = 4 * count * round_up(term.product.heads, HEAD_GROUP)
            scores = self._workspace.memory((key, "scores"), size)
        source = bound.source._replace(ids=address_of(senders.rows))
        own = BoundTerm(
            term._replace(aggregator=AGGREGATORS[Aggregator.OWN], shifts=0),
            source,
            source,
            source_scores=scores,
        )
        projected = rows._replace(ids=address_of(senders.places))
        return (
            _Output([own], count, update.plain_epilogue, rows, update.max_task_targets, key[0]),
            bound._replace(source=projected, is_projected=True, source_scores=scores),
        )

    def _new_logits(self, count: int, width: int) -> Rows:
        """The logits outlive the batch, so they cannot lie in the workspace."""
        self._padded_logits = np.empty((count, width), np.float32)
        return Rows(address_of(self._padded_logits), width, 4 * width)

    def _add_phase(self, outputs: list[_Output]) -> None:
        """Adds the costly tasks first, so that the threads finish close together."""
        after, block = len(self._tasks), self.program.isa.block_rows
        cost = sum(output.targets * len(output.terms) for output in outputs)
        task_cost = -(-cost // (_TASKS_PER_THREAD * self._threads))
        for terms, count, epilogue, rows, max_targets, update in sorted(
            outputs, key=lambda o: -len(o.terms)
        ):
            size = min(max_targets, round_up(task_cost // max(1, len(terms)) + 1, block))
            start = len(self._terms)
            self._terms += terms
            end, stride = len(self._terms), sum_stride(rows.width)
            self._tasks += [
                Task(
                    start,
                    end,
                    first,
                    min(first + size, count),
                    epilogue,
                    rows,
                    stride,
                    after,
                    update,
                )
                for first in range(0, count, size)
            ]
