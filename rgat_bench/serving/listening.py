"""Runs the event loop on a thread of its own, and stops without dropping a request."""

import asyncio
import socket
from collections.abc import Callable, Coroutine
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import closing, suppress
from ipaddress import ip_address
from threading import Thread
from typing import Any

from rgat_bench.endpoints import protocol
from rgat_bench.errors import InputError
from rgat_bench.serving.connections import Connections
from rgat_bench.serving.endpoint import Endpoint
from rgat_bench.serving.settings import ServeSettings

_BACKLOG, _SPARE_FILES = 1024, 256
_LAST_IDLE_SECONDS = 0.1  # a connection that is still in use may be about to send


class Listener:
    """Answers the probes from the start, while the thread that made it loads the model."""

    def __init__(self, settings: ServeSettings) -> None:
        self._settings = settings
        self._token = protocol.token_from_environment()
        self._socket = _listening_socket(settings.host, settings.port, bool(self._token))
        self.host, self.port, *_ = self._socket.getsockname()
        _allow_files(2 * settings.max_connections + _SPARE_FILES)
        self.ended = Future[None]()
        """Is done once the last request has been answered. It has any error that stopped them."""
        started = Future[Endpoint]()
        Thread(target=self._run, args=[started], name="event loop", daemon=True).start()
        self.endpoint = started.result()

    def call(self, work: Coroutine[Any, Any, None]) -> None:
        """Does nothing once the loop has stopped."""
        with closing(work), suppress(RuntimeError, CancelledError):
            done = asyncio.run_coroutine_threadsafe(work, self._loop)
            wait([done, self.ended], return_when=FIRST_COMPLETED)
            if done.done():
                done.result()

    def stop(self) -> None:
        """Any thread or signal handler may call this."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.endpoint.stop)

    def _run(self, started: Future[Endpoint]) -> None:
        try:
            with self._socket:
                asyncio.run(self._listen(started))
        except BaseException as error:
            (self.ended if started.done() else started).set_exception(error)
        else:
            self.ended.set_result(None)

    async def _listen(self, started: Future[Endpoint]) -> None:
        settings = self._settings
        self._loop = asyncio.get_running_loop()
        connections = Connections(settings.max_connections, settings.idle_timeout)
        endpoint = Endpoint(settings, self._token, ip_address(self.host).is_loopback, connections)
        accept = await connections.acceptor_for(endpoint.application, endpoint.handle)
        server = await self._loop.create_server(accept, sock=self._socket.dup(), backlog=_BACKLOG)
        started.set_result(endpoint)
        while not endpoint.stopped.done():
            await asyncio.wait([endpoint.stopped], timeout=min(1, settings.idle_timeout / 4))
            connections.close_idle(settings.idle_timeout)
        if endpoint.deployment:
            await asyncio.sleep(settings.drain)  # so that a load balancer sees readiness fail
        await self._stop_accepting(server, accept)
        while not connections.are_all_closed:  # each request in flight is answered, or times out
            await asyncio.sleep(0.02)
            connections.close_idle(_LAST_IDLE_SECONDS)
        if failure := endpoint.stopped.result():
            raise failure

    async def _stop_accepting(
        self, server: asyncio.Server, accept: Callable[[], asyncio.Protocol]
    ) -> None:
        """Closing the port would reset the connections that the system has already accepted."""
        self._loop.remove_reader(server.sockets[0].fileno())
        await asyncio.sleep(0.01)  # those that the loop has just accepted need its server still
        server.close()
        waiting = []
        with self._socket, suppress(OSError):
            self._socket.setblocking(False)
            while True:
                waiting.append(self._socket.accept()[0])
        for connection in waiting:
            await self._loop.connect_accepted_socket(accept, connection)


def _listening_socket(host: str, port: int, has_token: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not (has_token or ip_address(address[0]).is_loopback):
            raise InputError(
                f"other machines can reach --host {host}, so it needs a bearer token in the "
                f"variable {protocol.TOKEN_VARIABLE}"
            )
        listening = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(f"cannot listen on {host}, port {port}: {cause}") from None
    # asyncio turns off Nagle's algorithm only for sockets that name their protocol.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listening.detach())


def _allow_files(count: int) -> None:
    """Each connection is an open file, and the usual limit is 1,024."""
    import resource  # Windows has none

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
