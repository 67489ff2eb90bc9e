"""Cuts one batch into the tasks that the threads take."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rgat_bench.backends.fused.cpu.kernels.attention import QUAD
from rgat_bench.backends.fused.cpu.memory import Workspace
from rgat_bench.backends.fused.cpu.program import CompiledUpdate, Program, sum_stride
from rgat_bench.backends.fused.cpu.records import Epilogue, Rows, Step, Task, address_of, records
from rgat_bench.backends.fused.plan import MIN_SAVED_ROWS, sources_to_project_first
from rgat_bench.graph.topology import Relation
from rgat_bench.models.layers import Aggregator, degree_roots
from rgat_bench.models.widths import round_up
from rgat_bench.sampling.subgraph import Subgraph

_TASKS_PER_THREAD = 2


class Senders(NamedTuple):
    """A relation's distinct sources, where they are few enough to be projected first."""

    rows: np.ndarray
    """Their rows in the layer's input."""
    places: np.ndarray
    """Maps each source node to its index in `rows`."""


def choose_senders(program: Program, subgraph: Subgraph) -> dict[tuple[int, Relation], Senders]:
    """Finds the relations to project first, in each layer. It reads every edge, like sampling."""
    chosen = {}
    for layer, updates in enumerate(program.layers):
        hops = len(program.layers) - 1 - layer
        for node_type, update in updates.items():
            if (targets := subgraph.reached[node_type][hops]) <= MIN_SAVED_ROWS:
                continue
            for relation in (relation for relation, _ in update.terms if relation):
                sources = subgraph.reached[relation.source][hops + 1]
                edges = subgraph.edges[relation]
                nodes, places = sources_to_project_first(*edges, targets, sources)
                if len(nodes):
                    rows = nodes if layer else subgraph.nodes[relation.source][nodes]
                    chosen[layer, relation] = Senders(rows, places)
    return chosen


class _Output(NamedTuple):
    """Describes one table of rows that a phase must compute."""

    steps: list[Step]
    targets: int
    epilogue: Epilogue
    rows: Rows
    max_task_targets: int


class BatchTasks:
    """The tasks come in phases, and a phase reads what the earlier ones wrote.

    They point into the subgraph, the senders and the workspace, which must outlive them.
    """

    def __init__(
        self,
        program: Program,
        features: Mapping[str, Rows],
        subgraph: Subgraph,
        senders: Mapping[tuple[int, Relation], Senders],
        workspace: Workspace,
        threads: int,
    ) -> None:
        self._program, self._subgraph, self._senders = program, subgraph, senders
        self._workspace, self._threads = workspace, threads
        self._edges = {r: tuple(map(address_of, edges)) for r, edges in subgraph.edges.items()}
        self._degree_roots: dict[Relation, np.ndarray] = {}
        self._steps: list[Step] = []
        self._tasks: list[Task] = []
        inputs = {n: features[n]._replace(ids=address_of(ids)) for n, ids in subgraph.nodes.items()}
        for layer in range(len(program.layers)):
            inputs = self._add_layer(layer, inputs)
        if program.classifier:
            self._add_classifier(program.classifier, inputs[program.seed_type])
        self.steps, self.tasks = records(Step, self._steps), records(Task, self._tasks)

    def logits(self) -> np.ndarray:
        """Returns the logits, which are valid once the tasks are done."""
        return self._padded_logits[:, self._program.logit_columns]

    def _add_layer(self, layer: int, inputs: Mapping[str, Rows]) -> dict[str, Rows]:
        hops, outputs = len(self._program.layers) - 1 - layer, {}
        projections: list[_Output] = []
        for name, update in self._program.layers[layer].items():
            count, steps = self._subgraph.reached[name][hops], []
            for relation, term in update.terms if count else ():
                if not relation:
                    steps.append(Step(term, inputs[name], inputs[name]))
                elif self._subgraph.edges[relation].offsets[count]:
                    ends = inputs[relation.source], inputs[name]
                    step = Step(term, *ends, *self._edges[relation])
                    if term.aggregator == Aggregator.NORMALISED:
                        step = step._replace(degree_roots=self._roots_of(relation))
                    if senders := self._senders.get((layer, relation)):
                        projection, step = self._project_first(
                            layer, relation, update, step, senders
                        )
                        projections.append(projection)
                    steps.append(step)
            # Steps that add projected rows go last, when the targets' sums are in cache.
            steps.sort(key=lambda step: step.is_projected)
            layout = update.layout
            if hops or self._program.classifier:
                rows = self._workspace.rows((layer, name), count, layout.width, layout.row_format)
            else:
                rows = self._new_logits(count, layout.width)
            outputs[name] = _Output(steps, count, update.epilogue, rows, update.max_task_targets)
        self._add_phase(projections)
        self._add_phase(list(outputs.values()))
        return {name: output.rows for name, output in outputs.items()}

    def _project_first(
        self, layer: int, relation: Relation, update: CompiledUpdate, step: Step, senders: Senders
    ) -> tuple[_Output, Step]:
        """Splits a step in two: the projection of its senders, and their weighted sums."""
        count, term, scores = len(senders.rows), step.term, 0
        row_format = self._program.engine.hidden_format
        rows = self._workspace.rows((layer, relation), count, update.layout.width, row_format)
        if term.aggregator == Aggregator.ATTENTION:
            size = 4 * count * round_up(term.product.heads, QUAD)
            scores = self._workspace.memory((layer, relation, "scores"), size)
        source = step.source._replace(ids=address_of(senders.rows))
        own = Step(term._replace(aggregator=Aggregator.OWN), source, source, source_scores=scores)
        projected = rows._replace(ids=address_of(senders.places))
        return (
            _Output([own], count, update.plain_epilogue, rows, update.max_task_targets),
            step._replace(source=projected, is_projected=True, source_scores=scores),
        )

    def _add_classifier(self, update: CompiledUpdate, hidden: Rows) -> None:
        count = self._subgraph.reached[self._program.seed_type][0]
        rows = self._new_logits(count, update.layout.width)
        steps = [Step(term, hidden, hidden) for _, term in update.terms]
        self._add_phase([_Output(steps, count, update.epilogue, rows, update.max_task_targets)])

    def _new_logits(self, count: int, width: int) -> Rows:
        """The logits outlive the batch, so they cannot lie in the workspace."""
        self._padded_logits = np.empty((count, width), np.float32)
        return Rows(address_of(self._padded_logits), width, 4 * width)

    def _roots_of(self, relation: Relation) -> int:
        if relation not in self._degree_roots:
            self._degree_roots[relation] = degree_roots(self._subgraph, relation)
        return address_of(self._degree_roots[relation])

    def _add_phase(self, outputs: list[_Output]) -> None:
        """Adds the costly tasks first, so that the threads finish close together."""
        after, block = len(self._tasks), self._program.engine.block_rows
        cost = sum(output.targets * len(output.steps) for output in outputs)
        task_cost = -(-cost // (_TASKS_PER_THREAD * self._threads))
        for steps, count, epilogue, rows, max_targets in sorted(
            outputs, key=lambda o: -len(o.steps)
        ):
            size = min(max_targets, round_up(task_cost // max(1, len(steps)) + 1, block))
            start = len(self._steps)
            self._steps += steps
            end, stride = len(self._steps), sum_stride(rows.width)
            self._tasks += [
                Task(start, end, first, min(first + size, count), epilogue, rows, stride, after)
                for first in range(0, count, size)
            ]
