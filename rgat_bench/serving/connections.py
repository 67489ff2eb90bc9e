"""Bounds the server's connections, and closes those that idle. aiohttp has no such limit."""

import asyncio
import logging
import select
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiohttp import web

from rgat_bench.endpoints import protocol

TOO_MANY_CONNECTIONS = "there are too many connections"
# Beyond the limit, this many connections may take this long to say what they want.
_SPARE_CONNECTIONS = 128
_SPARE_SECONDS = 1.0
_FULL = protocol.json_body({"error": TOO_MANY_CONNECTIONS}).content
_REFUSAL = (
    b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(_FULL), _FULL)
)


class Connections:
    def __init__(self, limit: int, idle_timeout: float) -> None:
        self.on_refusal: Callable[[], object] = lambda: None
        self._limit = limit
        self._idle_timeout = idle_timeout
        self._idle_since: dict[Any, float | None] = {}
        """Has each open connection, with None while one of its requests is being handled."""
        self._spare: set[Any] = set()
        """These are beyond the limit. They are accepted so that probes are still answered."""
        self._silent: dict[Any, None] = {}
        """Those of them that have sent no request yet, oldest first."""

    def count(self) -> int:
        return len(self._idle_since) - len(self._spare)

    @property
    def are_all_closed(self) -> bool:
        return not self._idle_since

    async def acceptor_for(
        self, application: web.Application, handle: Callable[..., Awaitable[web.StreamResponse]]
    ) -> Callable[[], asyncio.Protocol]:
        """Returns the event loop's factory of connections. `handle` takes the router first."""
        await (runner := web.AppRunner(application)).setup()
        assert runner.server
        (quiet := logging.Logger("http")).disabled = True  # a client's garbage is not our error
        server = _Server(
            partial(handle, runner.server.request_handler),
            request_factory=runner.server.request_factory,
            access_log=None,
            logger=quiet,
            auto_decompress=False,
            handler_cancellation=True,
        )
        server.forget = self._forget
        return lambda: self._admit(server())

    def begin_request(self, connection: Any) -> bool:
        """Says whether the connection is a spare one."""
        if connection in self._idle_since:
            self._idle_since[connection] = None
        self._silent.pop(connection, None)
        return connection in self._spare

    def end_request(self, connection: Any) -> None:
        if connection in self._idle_since:
            self._idle_since[connection] = time.monotonic()

    def close_idle(self, seconds: float) -> None:
        """A connection that sends its headers a byte at a time is idle too."""
        now = time.monotonic()
        for connection, since in list(self._idle_since.items()):
            if since is None or now - since < seconds:
                continue
            if not (transport := connection.transport):
                self._forget(connection)
            elif not transport.get_write_buffer_size():
                # A request may have arrived while the loop was busy.
                if now - since >= self._idle_timeout or not _has_unread_bytes(transport):
                    transport.close()
            elif now - since >= self._idle_timeout:  # it is not reading its answer
                transport.abort()

    def _admit(self, connection: Any) -> Any:
        if self.count() >= self._limit:
            if len(self._silent) >= _SPARE_CONNECTIONS:
                self._refuse(next(iter(self._silent)))
            self._spare.add(connection)
            self._silent[connection] = None
            asyncio.get_running_loop().call_later(_SPARE_SECONDS, self._refuse, connection)
        self._idle_since[connection] = time.monotonic()
        return connection

    def _refuse(self, connection: Any) -> None:
        if connection in self._silent and (transport := connection.transport):
            del self._silent[connection]
            self.on_refusal()
            transport.write(_REFUSAL)
            transport.close()

    def _forget(self, connection: Any) -> None:
        self._idle_since.pop(connection, None)
        self._spare.discard(connection)
        self._silent.pop(connection, None)


def _has_unread_bytes(transport: asyncio.Transport) -> bool:
    waiting = select.poll()
    waiting.register(transport.get_extra_info("socket").fileno(), select.POLLIN)
    return bool(waiting.poll(0))


class _Server(web.Server):
    forget: Any

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self.forget(handler)
