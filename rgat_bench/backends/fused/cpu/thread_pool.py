"""Lays out a team's memory, and starts and stops its helper threads."""

import os
import weakref
from functools import partial
from threading import get_native_id

import numpy as np

from rgat_bench.backends.fused.cpu.kernels.compiling import compile_callback
from rgat_bench.backends.fused.cpu.memory import Arena, Limits, new_scratch
from rgat_bench.backends.fused.cpu.pointers import address_of, layout_of
from rgat_bench.backends.fused.cpu.tasks import run_task
from rgat_bench.backends.fused.cpu.team import CallerSlot, Team, help_callers
from rgat_bench.backends.fused.cpu.timing import STAGES
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.host.compiled import compile_now
from rgat_bench.host.threads import NativeThread

_LINE_WORDS = 8


class ThreadPool:
    """At most `threads` threads compute: up to `callers` that call in, and helpers."""

    def __init__(self, threads: int, callers: int, limits: Limits, stopwatch: Stopwatch) -> None:
        self.threads = threads
        self._shared = (shared := _Shared())
        self._nanoseconds = nanoseconds = np.zeros(
            (callers + threads - 1, 2 * _LINE_WORDS), np.int64
        )
        stopwatch.watch(STAGES, nanoseconds)
        slots = [
            CallerSlot(
                offered=shared.counter(),
                taken=shared.counter(),
                done=shared.counter(),
                scratch=new_scratch(limits, shared.arena, own, 0),
            )
            for own in nanoseconds[:callers]
        ]
        first = shared.arena.store_records(CallerSlot, slots)
        self.slots = [first + n * layout_of(CallerSlot).itemsize for n in range(callers)]
        """Only one caller at a time may use each of these."""
        team = Team(
            slots=first,
            slot_count=callers,
            threads=threads,
            busy=shared.counter(),
            is_closed=address_of(shared.is_closed),
            reader=shared.reader,
            writer=shared.writer,
            run_task=compile_callback(run_task).address,
        )
        self.team = shared.arena.store_records(Team, [team])
        compile_now(help_callers)
        self._stop = weakref.finalize(self, shared.stop, threads - 1)
        self._helpers = [
            NativeThread(partial(_help, shared, self.team, limits, own, number))
            for number, own in enumerate(nanoseconds[callers:])
        ]

    def check_guards(self) -> None:
        for arena in (self._shared.arena, *self._shared.helpers_arenas):
            arena.check_guards()

    def close(self) -> None:
        self._stop()
        for helper in self._helpers:
            helper.join()


class _Shared:
    """Holds what must last for as long as the pool or any helper does."""

    def __init__(self) -> None:
        self.arena = Arena()
        self._process = os.getpid()
        self.helpers_arenas: list[Arena] = []
        self.is_closed = self.arena.array(np.int64, 1)
        self.reader, self.writer = os.pipe()
        for end in (self.reader, self.writer):
            weakref.finalize(self, os.close, end).atexit = False

    def counter(self) -> int:
        """Each lies in a cache line of its own."""
        return address_of(self.arena.array(np.int64, 1))

    def stop(self, helpers: int) -> None:
        if os.getpid() == self._process:  # a forked process has the pipe, and not the threads
            self.is_closed[0] = 1
            os.write(self.writer, bytes(helpers))


def _help(shared: _Shared, team: int, limits: Limits, nanoseconds: np.ndarray, home: int) -> None:
    arena = Arena()  # allocated here, on this thread's NUMA node
    scratch = new_scratch(limits, arena, nanoseconds, get_native_id())
    shared.helpers_arenas.append(arena)
    help_callers(team, scratch, home)
