"""Lets the server's event loop wait for updates. Those that arrive during a sync share the next."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from rgat_bench.endpoints.protocol import InferRequest
from rgat_bench.errors import RunError
from rgat_bench.serving.refusals import busy

if TYPE_CHECKING:
    from rgat_bench.serving.state.updating import Updater


class UpdateQueue:
    def __init__(self, updater: "Updater", limit: int, stop: Callable[[RunError], None]) -> None:
        self.updater = updater
        self._limit = limit
        self._stop = stop
        self._waiting: dict[asyncio.Future[str], InferRequest] = {}
        self._task: asyncio.Task[None] | None = None

    async def acknowledged(self, request: InferRequest) -> str:
        """An update goes ahead even if its client has gone."""
        if len(self._waiting) >= self._limit:
            raise busy()
        answer = asyncio.get_running_loop().create_future()
        self._waiting[answer] = request
        self._task = self._task or asyncio.create_task(self._work())
        return await answer

    async def _work(self) -> None:
        while group := self._waiting:
            self._waiting = {}
            outcomes = await asyncio.wrap_future(self.updater.submit(list(group.values())))
            if self.updater.lost:
                self._stop(self.updater.lost)
            for answer, outcome in zip(group, outcomes, strict=True):
                if answer.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    answer.set_exception(outcome)
                else:
                    answer.set_result(outcome)
        self._task = None
