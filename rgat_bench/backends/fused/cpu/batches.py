"""Makes the compiled call for a batch, on buffers that are kept from one batch to the next."""

from contextlib import AbstractContextManager, nullcontext
from threading import Lock
from typing import NamedTuple

import numpy as np

from rgat_bench.backends.fused.cpu import driver
from rgat_bench.backends.fused.cpu.binding import BoundGraph, BoundGrowth, BoundSubgraph
from rgat_bench.backends.fused.cpu.memory import SpaceFullError, Workspace
from rgat_bench.backends.fused.cpu.pointers import address_of, records
from rgat_bench.backends.fused.cpu.program import Program
from rgat_bench.backends.fused.cpu.records import Batch, NewRows, Patch
from rgat_bench.backends.fused.cpu.thread_pool import ThreadPool
from rgat_bench.backends.fused.cpu.timing import tracing
from rgat_bench.host.machine import require_memory
from rgat_bench.records.timeline import is_recording

NO_LIMIT, NO_IDS = 2**62, np.empty(0, np.int64)
_OWN_BYTES = 16 << 20
_NO_TRACE = nullcontext(0)
# This many threads share a large batch. More would wait longer at the end of each layer, and fewer
# would need more batches in memory.
_THREADS_PER_TEAM = 8
_TABLE_SPACE, _SPACE, _NODES, _EDGES, _NEW_ROWS, _PATCHES, _TRACE = map(
    Batch._fields.index, ("table_space", "space", "nodes", "edges", "new_rows", "patches", "trace")
)


class _Buffers(NamedTuple):
    """A batch writes all that it reads of these."""

    subgraph: Workspace
    rows: Workspace
    fields: np.ndarray
    address: int
    growth: np.ndarray
    growth_records: tuple[int, int]


class BatchRunner:
    """Each seat has room for a small batch's rows. Large batches take turns with a team's."""

    def __init__(self, program: Program, graph: BoundGraph, pool: ThreadPool, seats: int) -> None:
        self._program, self._graph, self._pool = program, graph, pool
        self._buffers = [self._new_buffers() for _ in range(seats)]
        teams = -(-pool.threads // _THREADS_PER_TEAM)
        self._large = [(Lock(), Workspace(_OWN_BYTES)) for _ in range(teams)]

    def run(
        self,
        seeds: np.ndarray,
        groups: np.ndarray,
        salt: int,
        max_edges: int,
        logits: np.ndarray,
        subgraph: BoundSubgraph | None = None,
        growth: BoundGrowth | None = None,
    ) -> bool:
        """Takes what `driver.answer` does, and says whether it kept within `max_edges`."""
        lock, number, seat = self._pool.free_place()
        own, rows, fields, batch, growth_words, growth_records = self._buffers[number]

        def attempt(seeds: np.ndarray, rows: Workspace) -> int | None:
            fields[_TABLE_SPACE] = fields[_SPACE] = rows.address
            rows.clear()
            team = self._pool.team
            try:
                return driver.answer(team, seat, batch, seeds, groups, salt, max_edges, logits)
            except (SpaceFullError, IndexError) as error:
                driver.leave_seat(team, seat)
                if isinstance(error, IndexError):
                    raise
                return None

        with lock, self.tracing() as fields[_TRACE]:
            if subgraph:
                fields[_NODES], fields[_EDGES] = subgraph.node_records, subgraph.edge_records
            if growth:
                growth_words[:] = growth.words
            fields[_NEW_ROWS], fields[_PATCHES] = growth_records if growth else (0, 0)
            own.clear()
            while (edges := attempt(seeds, rows)) is None and own.is_full:
                _grow(own)
            if edges is not None:
                return edges <= max_edges
            free = (each for each in self._large if not each[0].locked())
            turn, rows = next(free, self._large[number % len(self._large)])
            with turn:
                while attempt(NO_IDS, rows) is None:
                    _grow(rows)
            return True

    def tracing(self) -> AbstractContextManager[int]:
        if not is_recording():
            return _NO_TRACE
        return tracing(self._program.table_names, self._program.term_names)

    def _new_buffers(self) -> _Buffers:
        subgraph, rows = Workspace(_OWN_BYTES), Workspace(_OWN_BYTES)
        batch = Batch(
            self._program.address, self._graph.address, self._pool.threads, subgraph.address, 0, 0
        )
        record = records(Batch, [batch])
        row_words = len(self._graph.types) * len(NewRows._fields)
        growth = np.zeros(row_words + len(self._graph.relations) * len(Patch._fields), np.int64)
        addresses = address_of(growth), address_of(growth) + 8 * row_words
        return _Buffers(
            subgraph, rows, record.view(np.int64), address_of(record), growth, addresses
        )


def _grow(workspace: Workspace) -> None:
    require_memory(workspace.used, "a batch", "; a smaller --max-batchsize needs less")
    workspace.grow()
