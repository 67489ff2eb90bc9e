"""Lets the server's event loop wait for the engine."""

import asyncio
from collections import deque
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # the server answers its probes before torch has been imported
    from rgat_bench.engine.engine import Engine
    from rgat_bench.engine.requests import Request


class Answerer:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._arrived: list[Request] = []
        self._answered = deque[asyncio.Future[None]]()
        self._is_waking = False

    async def answer(self, request: "Request") -> np.ndarray:
        answered = self._loop.create_future()
        request.on_end = partial(self._finished, answered)
        if not self._arrived:  # the requests that the loop has already read go together
            self._loop.call_soon(self._submit)
        self._arrived.append(request)
        try:
            await answered
        except asyncio.CancelledError:
            request.cancel()  # the ids of a client that has gone are dropped
            raise
        return request.result()

    def _submit(self) -> None:
        """For brief work, handing a batch to another thread would cost more than it frees."""
        requests = self._arrived
        self._arrived = []
        self._engine.submit(requests, "if brief")

    def _finished(self, answered: asyncio.Future[None]) -> None:
        """May run on an engine's thread. One wake-up of the loop serves a whole batch."""
        self._answered.append(answered)
        if not self._is_waking:
            self._is_waking = True
            with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._is_waking = False
        while self._answered:
            if not (answered := self._answered.popleft()).done():
                answered.set_result(None)
