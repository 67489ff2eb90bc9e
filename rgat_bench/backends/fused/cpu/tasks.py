"""Cuts one batch into the tasks that the threads take."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rgat_bench.backends.fused.cpu.kernels.attention import QUAD
from rgat_bench.backends.fused.cpu.memory import Workspace
from rgat_bench.backends.fused.cpu.program import CompiledStage, EdgeKind, Program, sum_stride
from rgat_bench.backends.fused.cpu.records import Epilogue, Rows, Step, Task, address_of, records
from rgat_bench.backends.fused.plan import MIN_SAVED_ROWS, sources_to_project_first
from rgat_bench.models.edges import WeightedEdges, edges_for
from rgat_bench.models.layers import Aggregator
from rgat_bench.models.stages import Table
from rgat_bench.models.widths import round_up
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
    """Is keyed by the number of a stage and that of its reading."""


def prepare_batch(program: Program, subgraph: Subgraph) -> Batch:
    """Does all that must read every edge, like sampling, before the threads take the batch."""
    kinds = {reading.edges for stage in program.stages for reading in stage.readings}
    batch = Batch(subgraph, {kind: edges_for(subgraph, *kind) for kind in kinds if kind}, {})
    for number, stage in enumerate(program.stages):
        if (targets := subgraph.reached[stage.node_type][stage.hops]) <= MIN_SAVED_ROWS:
            continue
        for place, (_, table, _, kind) in enumerate(stage.readings):
            if not kind:
                continue
            sources = subgraph.reached[kind.relation.source][stage.hops + 1]
            nodes, places = sources_to_project_first(*batch.edges[kind].adjacency, targets, sources)
            if len(nodes):
                rows = subgraph.nodes[table][nodes] if isinstance(table, str) else nodes
                batch.senders[number, place] = Senders(rows, places)
    return batch


class _Output(NamedTuple):
    """Describes one table of rows that a phase must compute."""

    steps: list[Step]
    targets: int
    epilogue: Epilogue
    rows: Rows
    max_task_targets: int
    stage: int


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
            name: features[name]._replace(ids=address_of(ids))
            for name, ids in batch.subgraph.nodes.items()
        }
        self._steps: list[Step] = []
        self._tasks: list[Task] = []
        for level in program.levels:
            projections: list[_Output] = []
            outputs = [self._output_of(number, projections) for number in level]
            self._add_phase(projections)
            self._add_phase(outputs)
        self.steps, self.tasks = records(Step, self._steps), records(Task, self._tasks)

    def logits(self) -> np.ndarray:
        """Returns the logits, which are valid once the tasks are done."""
        return self._padded_logits[:, self.program.logit_columns]

    def _output_of(self, number: int, projections: list[_Output]) -> _Output:
        """Plans one stage, and adds what must be projected before it to `projections`."""
        stage = self.program.stages[number]
        count, steps = self._batch.subgraph.reached[stage.node_type][stage.hops], []
        for place, (term, source, target, kind) in enumerate(stage.readings if count else ()):
            ends = self._tables[source], self._tables[target]
            if not kind:
                steps.append(Step(term, *ends))
            elif self._batch.edges[kind].adjacency.offsets[count]:
                step = Step(term, *ends, *self._edges[kind])
                if (number, place) in self._batch.senders:
                    projection, step = self._project_first((number, place), stage, step)
                    projections.append(projection)
                steps.append(step)
        # Steps that add projected rows go last, when the targets' sums are in cache.
        steps.sort(key=lambda step: step.is_projected)
        if stage is self.program.stages[-1]:
            rows = self._new_logits(count, stage.layout.width)
        else:
            rows = self._workspace.rows(number, count, stage.layout.width, stage.layout.row_format)
        self._tables[number] = rows
        return _Output(steps, count, stage.epilogue, rows, stage.max_task_targets, number)

    def _project_first(
        self, key: tuple[int, int], stage: CompiledStage, step: Step
    ) -> tuple[_Output, Step]:
        """Splits a step in two: the projection of its senders, and their weighted sums."""
        senders, term, scores = self._batch.senders[key], step.term, 0
        count, row_format = len(senders.rows), self.program.engine.hidden_format
        rows = self._workspace.rows(key, count, stage.layout.width, row_format)
        if term.aggregator == Aggregator.ATTENTION:
            size = 4 * count * round_up(term.product.heads, QUAD)
            scores = self._workspace.memory((key, "scores"), size)
        source = step.source._replace(ids=address_of(senders.rows))
        own = Step(
            term._replace(aggregator=Aggregator.OWN, shifts=0), source, source, source_scores=scores
        )
        projected = rows._replace(ids=address_of(senders.places))
        return (
            _Output([own], count, stage.plain_epilogue, rows, stage.max_task_targets, key[0]),
            step._replace(source=projected, is_projected=True, source_scores=scores),
        )

    def _new_logits(self, count: int, width: int) -> Rows:
        """The logits outlive the batch, so they cannot lie in the workspace."""
        self._padded_logits = np.empty((count, width), np.float32)
        return Rows(address_of(self._padded_logits), width, 4 * width)

    def _add_phase(self, outputs: list[_Output]) -> None:
        """Adds the costly tasks first, so that the threads finish close together."""
        after, block = len(self._tasks), self.program.engine.block_rows
        cost = sum(output.targets * len(output.steps) for output in outputs)
        task_cost = -(-cost // (_TASKS_PER_THREAD * self._threads))
        for steps, count, epilogue, rows, max_targets, stage in sorted(
            outputs, key=lambda o: -len(o.steps)
        ):
            size = min(max_targets, round_up(task_cost // max(1, len(steps)) + 1, block))
            start = len(self._steps)
            self._steps += steps
            end, stride = len(self._steps), sum_stride(rows.width)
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
                    stage,
                )
                for first in range(0, count, size)
            ]
