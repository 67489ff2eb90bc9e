"""Makes the compiled calls of a team of threads, on buffers that are kept from batch to batch."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from rgat_bench.backends.fused.cpu import driver
from rgat_bench.backends.fused.cpu.binding import BoundGraph, BoundSubgraph
from rgat_bench.backends.fused.cpu.growth import BoundGrowth
from rgat_bench.backends.fused.cpu.lending import Lender
from rgat_bench.backends.fused.cpu.memory import SpaceFullError, Workspace
from rgat_bench.backends.fused.cpu.pointers import address_of, records
from rgat_bench.backends.fused.cpu.program import Program
from rgat_bench.backends.fused.cpu.records import BatchState
from rgat_bench.backends.fused.cpu.thread_pool import ThreadPool
from rgat_bench.backends.fused.cpu.timing import tracing
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.host.compiled import compile_now
from rgat_bench.host.limits import require_memory
from rgat_bench.records.timeline import is_recording
from rgat_bench.sampling.kernels import NO_LIMIT

NO_IDS = np.empty(0, np.int64)
_OWN_BYTES = 16 << 20
# This many threads share a large batch. More would wait longer at the end of each layer, and fewer
# would need more batches in memory.
_THREADS_PER_TEAM = 8
_NODES, _EDGES = map(BatchState._fields.index, ("nodes", "edges"))


@dataclass(slots=True)
class Work:
    """Holds what `driver.answer` takes, and keeps alive what that reads by address."""

    seeds: np.ndarray
    groups: np.ndarray
    salt: int
    logits: np.ndarray
    max_edges: int = NO_LIMIT
    max_cycles: int = NO_LIMIT
    growth: BoundGrowth | None = None
    subgraph: BoundSubgraph | None = None
    moments: np.ndarray | None = None


@dataclass(frozen=True, slots=True)
class _Buffers:
    """Belongs to one caller's slot. A batch writes all that it reads of these."""

    number: int
    slot: int
    subgraph: Workspace
    rows: Workspace
    state: np.ndarray
    state_address: int


class BatchRunner:
    """Each slot has room for a small batch's rows. Large batches take turns with a team's."""

    max_new_edges = 0
    """One call may give a node this many more edges, and it will still fit the scratch memory."""

    def __init__(
        self,
        program: Program,
        graph: BoundGraph,
        threads: int,
        callers: int,
        max_degree: int,
        stopwatch: Stopwatch,
    ) -> None:
        """Each thread's scratch memory has room for a node that has `max_degree` edges."""
        self._max_degree = max_degree
        self.threads = threads
        self._program = program
        self._graph = graph
        self._pool = pool = ThreadPool(threads, callers, program.limits(max_degree), stopwatch)
        self._slots = Lender(self._new_buffers(*each) for each in enumerate(pool.slots))
        teams = -(-threads // _THREADS_PER_TEAM)
        self._large_rows = Lender(Workspace(_OWN_BYTES) for _ in range(teams))
        # These compile now, and not on a caller's thread, where Ctrl-C could interrupt that.
        self.run(Work(NO_IDS, NO_IDS, 0, np.empty((0, program.classes), np.float32)))
        compile_now(driver.leave_slot)

    def run(self, work: Work) -> bool:
        """Says whether the batch kept within its limits. Otherwise nothing has been computed."""
        if not is_recording():
            return self._slots.use(self._run, work, 0)
        with self.tracing() as trace:
            return self._slots.use(self._run, work, trace)

    def compute(self, phase: int, first_task: int, end_task: int) -> None:
        """Runs some tasks of a phase that has been planned already."""

        def in_slot(buffers: _Buffers) -> None:
            driver.compute(self._pool.team, buffers.slot, phase, first_task, end_task)
            self._pool.check_guards()

        self._slots.use(in_slot)

    def tracing(self) -> AbstractContextManager[int]:
        if not is_recording():
            return nullcontext(0)
        return tracing(self._program.table_names, self._program.term_names)

    def close(self) -> None:
        self._pool.close()

    def _run(self, buffers: _Buffers, work: Work, trace: int) -> bool:
        if work.subgraph:
            buffers.subgraph.clear()
            buffers.state[_NODES] = work.subgraph.node_records
            buffers.state[_EDGES] = work.subgraph.edge_records
        while True:
            has_fitted = self._attempt(buffers.rows, buffers, work, trace)
            if has_fitted is not None:
                return has_fitted
            if not buffers.subgraph.is_full:
                break
            _grow(buffers.subgraph)
        if work.max_cycles != NO_LIMIT:  # it might have to wait for the large rows
            return False
        sampled = replace(work, seeds=NO_IDS)
        return self._large_rows.use(self._run_large, buffers, sampled, trace, home=buffers.number)

    def _run_large(self, rows: Workspace, buffers: _Buffers, work: Work, trace: int) -> bool:
        while self._attempt(rows, buffers, work, trace) is None:
            _grow(rows)
        return True

    def _attempt(self, rows: Workspace, buffers: _Buffers, work: Work, trace: int) -> bool | None:
        """Returns None if a workspace is too small."""
        team = self._pool.team
        try:
            has_fitted = driver.answer(
                team,
                buffers.slot,
                buffers.state_address,
                rows.address,
                work.growth.address if work.growth else 0,
                0 if work.moments is None else address_of(work.moments),
                trace,
                work.seeds,
                work.groups,
                work.salt,
                work.max_edges,
                work.max_cycles,
                work.logits,
            )
        except (SpaceFullError, IndexError) as error:
            driver.leave_slot(team, buffers.slot)
            if isinstance(error, IndexError):
                raise
            return None
        if rows.is_guarded:
            rows.check_guards()
            buffers.subgraph.check_guards()
            self._pool.check_guards()
        return has_fitted

    def _new_buffers(self, number: int, slot: int) -> _Buffers:
        subgraph = Workspace(_OWN_BYTES)
        state = BatchState(
            network=self._program.address,
            graph=self._graph.address,
            threads=self.threads,
            max_degree=self._max_degree,
            subgraph_space=subgraph.address,
        )
        record = records(BatchState, [state])
        rows = Workspace(_OWN_BYTES)
        return _Buffers(number, slot, subgraph, rows, record.view(np.int64), address_of(record))


def _grow(workspace: Workspace) -> None:
    require_memory(workspace.used, "a batch", "; a smaller --max-batchsize needs less")
    workspace.grow()
