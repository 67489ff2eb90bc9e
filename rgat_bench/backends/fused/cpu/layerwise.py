"""Computes each needed node once in each layer, and reads the graph's edges where they lie."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rgat_bench.backends.fused.cpu import driver
from rgat_bench.backends.fused.cpu.batches import BatchRunner
from rgat_bench.backends.fused.cpu.binding import Bindings, BoundGraph
from rgat_bench.backends.fused.cpu.guards import GUARD_BYTES
from rgat_bench.backends.fused.cpu.instruction_sets import LINE
from rgat_bench.backends.fused.cpu.memory import Allocate, SpaceFullError, Workspace
from rgat_bench.backends.fused.cpu.planning import PHASES_PER_LAYER
from rgat_bench.backends.fused.cpu.pointers import address_of, layout_of, records
from rgat_bench.backends.fused.cpu.program import Program
from rgat_bench.backends.fused.cpu.records import BatchState, Nodes, Phase, Rows
from rgat_bench.sampling.reach import Reach

_STEP_CYCLES = 60_000_000  # for each thread; a small call may wait for one step
_MIN_STEP_TASKS = 8  # for each thread, so that they seldom wait for each other
_FIRST_SPACE_BYTES = 1 << 20


class _Layer(NamedTuple):
    phases: np.ndarray
    space: Workspace
    tables: Workspace
    last_reader: int


class LayerwisePass:
    """Plans every layer first. Their memory is touched only as they run, and freed once read."""

    def __init__(
        self,
        program: Program,
        graph: BoundGraph,
        runner: BatchRunner,
        reach: Reach,
        trace: int,
        allocate: Allocate,
    ) -> None:
        self._runner = runner
        self._bindings = Bindings()
        self._allocate = allocate
        self._reached = [reach.reached[name] for name in graph.types]
        nodes = [
            self._nodes(reach.nodes[name], reach.reached[name], len(table))
            for name, table in graph.features.items()
        ]
        seeds = sum(reached[0] for reached in self._reached)
        self.logits = allocate(4 * seeds * program.classes).view(np.float32).reshape(seeds, -1)
        unset = Rows(address=0, width=0, row_bytes=0)
        tables = graph.rows + [unset] * (len(program.table_names) - len(graph.rows))
        batch = BatchState(
            network=program.address,
            graph=graph.address,
            threads=runner.threads,
            nodes=self._bindings.records(Nodes, nodes),
            tables=self._bindings.records(Rows, tables),
            logits=address_of(self.logits),
            trace=trace,
        )
        self._layers = {n: self._planned(program, batch, n) for n in range(len(program.layers))}

    @property
    def peak_bytes(self) -> int:
        def held_at(now: int) -> int:
            live = (each for n, each in self._layers.items() if n <= now <= each.last_reader)
            return self._layers[now].space.used + sum(layer.tables.used for layer in live)

        return self.logits.nbytes + max(map(held_at, self._layers))

    def steps(self) -> Iterator[float]:
        """Computes `logits` in short steps, and yields the share that is done after each."""
        total = max(1, sum(int(each.phases["cost"].sum()) for each in self._layers.values()))
        done = 0.0
        live: list[tuple[int, Workspace]] = []
        for number in list(self._layers):
            layer = self._layers.pop(number)
            live = [(last_reader, tables) for last_reader, tables in live if last_reader >= number]
            live.append((layer.last_reader, layer.tables))
            for place, (tasks, cost) in enumerate(layer.phases[["task_count", "cost"]].tolist()):
                for_each_thread = max(_MIN_STEP_TASKS, _STEP_CYCLES * tasks // max(1, cost))
                size = self._runner.threads * for_each_thread
                for first in range(0, tasks, size):
                    end = min(first + size, tasks)
                    self._runner.compute(address_of(layer.phases[place:]), first, end)
                    done += cost * (end - first) / tasks
                    yield done / total
            layer.space.check_guards()
            layer.tables.check_guards()

    def _nodes(self, ids: np.ndarray, reached: list[int], count: int) -> Nodes:
        nodes = Nodes(ids=self._bindings.array(ids), reached=self._bindings.array(reached))
        order = np.arange(len(ids))
        if np.array_equal(ids, order):
            return nodes
        places = np.empty(count, np.int64)
        places[ids] = order  # either row of a repeated seed will do
        return nodes._replace(places=self._bindings.array(places))

    def _planned(self, program: Program, batch: BatchState, number: int) -> _Layer:
        updates = [u for u in program.layers[number] if not (u.logit_count or u.is_passed_on)]
        sizes = (
            self._reached[update.node_type][update.hops] * (update.epilogue.shape.row_bytes + 4)
            for update in updates
        )
        tables = Workspace(sum(sizes) + 2 * (LINE + GUARD_BYTES) * len(updates), self._allocate)
        space = Workspace(_FIRST_SPACE_BYTES, self._allocate)
        phases = np.zeros(PHASES_PER_LAYER, layout_of(Phase))
        record = records(
            BatchState, [batch._replace(space=space.address, table_space=tables.address)]
        )
        while True:
            try:
                driver.plan(address_of(record), number, address_of(phases))
                break
            except SpaceFullError:
                space.grow()
                tables.clear()
        readers = (program.last_readers[update.table] for update in updates)
        return _Layer(phases, space, tables, max(readers, default=number))
