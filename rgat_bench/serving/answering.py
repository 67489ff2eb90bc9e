"""Lets the server's event loop wait for the engine."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from rgat_bench.engine.calls import Call, Job
from rgat_bench.engine.targets import Target
from rgat_bench.serving.questions import Question

_SPARE_SECONDS = 0.005  # for less, handing a batch to another thread costs more than it frees


class Answerer:
    def __init__(self, target: Target) -> None:
        self._target, self._engine, self._loop = target, target.engine, asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(self._engine.concurrency + 1, "long calls")
        self._answered, self._is_waking = deque[asyncio.Future[None]](), False

        self._arrived: list[Call] = []

    async def answer(self, question: Question) -> np.ndarray:
        ids, additions = question
        if not len(ids) or (self._target.keeps_output and not additions):
            return self._target.predict(ids)
        if len(ids) > self._engine.max_batchsize:
            return await self._loop.run_in_executor(
                self._threads, self._target.predict, ids, additions
            )
        answered = self._loop.create_future()
        call: Call | Job
        if additions:
            call = self._engine.start_grown(ids, additions, partial(self._finished, answered))
        else:
            call = Call(ids, self._engine.max_batchsize, partial(self._finished, answered))
            if not self._arrived:  # the requests that the loop has already read go together
                self._loop.call_soon(self._start_calls)
            self._arrived.append(call)
        try:
            await answered
        finally:
            call.end()  # the ids of a client that has gone are dropped
        return call.result()

    def close(self) -> None:
        self._threads.shutdown()

    def _start_calls(self) -> None:
        calls, self._arrived = self._arrived, []
        self._engine.start(calls, _SPARE_SECONDS)

    def _finished(self, answered: asyncio.Future[None]) -> None:
        """May run on an engine's thread. One wake-up of the loop serves a whole batch."""
        self._answered.append(answered)
        if not self._is_waking:
            self._is_waking = True
            self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._is_waking = False
        while self._answered:
            if not (answered := self._answered.popleft()).done():
                answered.set_result(None)
