"""Cuts one batch into tasks, and chooses for each relation the order that needs fewer products."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numba import njit

from rgat_bench.backends.fused.cpu.kernels.attention import QUAD
from rgat_bench.backends.fused.cpu.memory import Workspace
from rgat_bench.backends.fused.cpu.program import CompiledUpdate, Program, sum_stride
from rgat_bench.backends.fused.cpu.records import Ending, Rows, Step, Task, address_of, records
from rgat_bench.graph.topology import Relation
from rgat_bench.models.folded import round_up
from rgat_bench.models.layers import Aggregator
from rgat_bench.sampling.subgraph import Subgraph

_TASKS_A_THREAD = 2
# Projecting first stores rows and reads them again, so it must save this share of the products.
_LEAST_SAVING = 0.25
_LEAST_SAVED_ROWS = 32


class Senders(NamedTuple):
    """A relation's distinct sources, where they are few enough to be projected first."""

    rows: np.ndarray
    """Their rows in the layer's input."""
    places: np.ndarray
    """Each source's place among them."""


def choose_senders(program: Program, subgraph: Subgraph) -> dict[tuple[int, Relation], Senders]:
    """By layer and relation. It reads every edge, so it belongs beside sampling."""
    chosen = {}
    for layer, updates in enumerate(program.layers):
        hops = len(program.layers) - 1 - layer
        for node_type, update in updates.items():
            if (targets := subgraph.reached[node_type][hops]) <= _LEAST_SAVED_ROWS:
                continue
            for relation in (relation for relation, _ in update.terms if relation):
                sources = subgraph.reached[relation.source][hops + 1]
                nodes, places = _few_senders(*subgraph.edges[relation], targets, sources)
                if len(nodes):
                    rows = nodes if layer else subgraph.nodes[relation.source][nodes]
                    chosen[layer, relation] = Senders(rows, places)
    return chosen


@njit(cache=True, nogil=True)
def _few_senders(
    offsets: np.ndarray, sources: np.ndarray, target_count: int, source_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct sources and each one's place among them, or nothing if they are too many."""
    receivers = 0
    for target in range(target_count):
        receivers += offsets[target + 1] > offsets[target]
    most = max(0, receivers - max(int(_LEAST_SAVING * receivers), _LEAST_SAVED_ROWS))
    nodes, is_listed, count = np.empty(most, np.int64), np.zeros(source_count, np.bool_), 0
    for source in sources[: offsets[target_count]]:
        if not is_listed[source]:
            if count == most:
                return np.empty(0, np.int64), np.empty(0, np.int64)
            nodes[count], is_listed[source] = source, True
            count += 1
    places = np.empty(source_count, np.int64)
    for place in range(count):
        places[nodes[place]] = place
    return nodes[:count], places


class _Output(NamedTuple):
    """Rows to compute."""

    steps: list[Step]
    targets: int
    ending: Ending
    rows: Rows
    longest_run: int


class Plan:
    """The tasks come in phases, and a phase reads what the earlier ones wrote.

    They hold addresses within the subgraph, the senders and the workspace, so keep those meanwhile.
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
        self._steps: list[Step] = []
        self._tasks: list[Task] = []
        inputs = {n: features[n]._replace(ids=address_of(ids)) for n, ids in subgraph.nodes.items()}
        for layer in range(len(program.layers)):
            inputs = self._add_layer(layer, inputs)
        self.logits = self._add_classifier(inputs[program.seed_type])
        self.steps, self.tasks = records(Step, self._steps), records(Task, self._tasks)

    def _add_layer(self, layer: int, inputs: Mapping[str, Rows]) -> dict[str, Rows]:
        hops, outputs = len(self._program.layers) - 1 - layer, {}
        projections: list[_Output] = []
        for name, update in self._program.layers[layer].items():
            count, steps = self._subgraph.reached[name][hops], []
            for relation, method in update.terms if count else ():
                if not relation:
                    steps.append(Step(method, inputs[name], inputs[name]))
                elif self._subgraph.edges[relation].offsets[count]:
                    ends = inputs[relation.source], inputs[name]
                    step = Step(method, *ends, *self._edges[relation])
                    if senders := self._senders.get((layer, relation)):
                        projection, step = self._project_first(
                            layer, relation, update, step, senders
                        )
                        projections.append(projection)
                    steps.append(step)
            # Those that add projected rows go last, when the targets' rows are in cache.
            steps.sort(key=lambda step: step.is_projected)
            layout = update.layout
            rows = self._workspace.rows((layer, name), count, layout.width, layout.row_format)
            outputs[name] = _Output(steps, count, update.ending, rows, update.longest_run)
        self._add_phase(projections)
        self._add_phase(list(outputs.values()))
        return {name: output.rows for name, output in outputs.items()}

    def _project_first(
        self, layer: int, relation: Relation, update: CompiledUpdate, step: Step, senders: Senders
    ) -> tuple[_Output, Step]:
        """Splits a step in two: the projection of its senders, and their weighted sums."""
        count, method, scores = len(senders.rows), step.method, 0
        row_format = self._program.engine.hidden_format
        rows = self._workspace.rows((layer, relation), count, update.layout.width, row_format)
        if method.aggregator == Aggregator.ATTENTION:
            size = 4 * count * round_up(method.product.heads, QUAD)
            scores = self._workspace.memory((layer, relation, "scores"), size)
        source = step.source._replace(ids=address_of(senders.rows))
        own = Step(method._replace(aggregator=Aggregator.OWN), source, source, source_scores=scores)
        projected = rows._replace(ids=address_of(senders.places))
        return (
            _Output([own], count, update.plain_ending, rows, update.longest_run),
            step._replace(source=projected, is_projected=True, source_scores=scores),
        )

    def _add_classifier(self, hidden: Rows) -> np.ndarray:
        update, count = self._program.classifier, self._subgraph.reached[self._program.seed_type][0]
        logits = np.empty((count, update.layout.width), np.float32)
        rows = Rows(address_of(logits), update.layout.width, 4 * update.layout.width)
        steps = [Step(method, hidden, hidden) for _, method in update.terms]
        self._add_phase([_Output(steps, count, update.ending, rows, update.longest_run)])
        return logits[:, : self._program.classes]

    def _add_phase(self, outputs: list[_Output]) -> None:
        """Costly tasks come first, so that the threads end close together."""
        after, block = len(self._tasks), self._program.engine.block_rows
        cost = sum(output.targets * len(output.steps) for output in outputs)
        task_cost = -(-cost // (_TASKS_A_THREAD * self._threads))
        for steps, count, ending, rows, longest in sorted(outputs, key=lambda o: -len(o.steps)):
            run = min(longest, round_up(task_cost // max(1, len(steps)) + 1, block))
            start = len(self._steps)
            self._steps += steps
            end, stride = len(self._steps), sum_stride(rows.width)
            self._tasks += [
                Task(start, end, first, min(first + run, count), ending, rows, stride, after)
                for first in range(0, count, run)
            ]
