"""Lets the server's event loop wait for the engine."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from rgat_bench.engine.targets import Target
from rgat_bench.serving.questions import Question


class Answerer:
    def __init__(self, target: Target) -> None:
        self._target, self._engine, self._loop = target, target.engine, asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(self._engine.concurrency + 1, "long calls")
        self._answered, self._is_waking = deque[asyncio.Future[None]](), False

    async def answer(self, question: Question) -> np.ndarray:
        ids, additions = question
        if not len(ids) or (self._target.keeps_output and not additions):
            return self._target.predict(ids)
        if len(ids) > self._engine.max_batchsize:
            return await self._loop.run_in_executor(
                self._threads, self._target.predict, ids, additions
            )
        answered = self._loop.create_future()
        call = self._engine.start_call(ids, partial(self._finished, answered), additions)
        try:
            await answered
        finally:
            call.end()  # the ids of a client that has gone are dropped
        return call.result()

    def close(self) -> None:
        self._threads.shutdown()

    def _finished(self, answered: asyncio.Future[None]) -> None:
        """Runs on an engine's thread. One wake-up of the loop serves a whole batch."""
        self._answered.append(answered)
        if not self._is_waking:
            self._is_waking = True
            self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._is_waking = False
        while self._answered:
            if not (answered := self._answered.popleft()).done():
                answered.set_result(None)
