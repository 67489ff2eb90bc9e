"""Opens the engine and the socket, bounds the connections, and stops without dropping a request."""

import asyncio
import gc
import logging
import signal
import socket
import time
from contextlib import closing, suppress
from dataclasses import replace
from ipaddress import ip_address
from threading import current_thread, main_thread
from typing import Any

import numpy as np
from aiohttp import web

from rgat_bench.endpoints import protocol
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.requests import Request
from rgat_bench.engine.resolve import resolve
from rgat_bench.errors import InputError
from rgat_bench.graph.additions import GraphShape
from rgat_bench.host.devices import on_the_first_gpu
from rgat_bench.records.progress import log
from rgat_bench.serving.endpoint import TOO_MANY_CONNECTIONS, Endpoint
from rgat_bench.serving.questions import QuestionReader
from rgat_bench.serving.settings import ServeSettings

_BACKLOG, _SPARE_FILES = 1024, 256
# Beyond the limit, this many connections may take this long to say what they want.
_SPARE_CONNECTIONS, _SPARE_SECONDS = 128, 1.0
_FULL = protocol.json_body({"error": TOO_MANY_CONNECTIONS}).content
_TOO_MANY_CONNECTIONS = (
    b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(_FULL), _FULL)
)


def run_server(settings: ServeSettings) -> None:
    """The address is taken first, so that a mistake there does not wait for the graph to load."""
    token = protocol.token_from_environment()
    with closing(_bound_socket(settings.host, settings.port, bool(token))) as bound:
        choices = resolve(settings.for_engine(), owns_process=True, is_lasting=True)
        questions = QuestionReader(choices, settings.id_attribute, settings.max_ids)
        # This thread runs the event loop, so the engine needs all of its own.
        with on_the_first_gpu():
            engine = Engine(replace(choices, owns_process=False))
        with closing(engine):
            _warm_up(engine)
            _allow_files(2 * settings.max_connections + _SPARE_FILES)
            gc.freeze()  # scanning torch's objects would stall every request for 0.3 s
            try:
                asyncio.run(_Listener(settings).run(bound, engine, questions, token))
            finally:
                gc.unfreeze()


def _warm_up(engine: Engine) -> None:
    """Compiles the kernels now, so that no request waits for that."""
    choices = engine.choices
    first = np.zeros(1, np.int64)
    engine.answer(Request(first))
    if choices.keeps_output:  # a request with additions makes a whole pass, and compiles nothing
        return
    edges = dict.fromkeys(choices.dataset.schema.relations, np.zeros((2, 1), np.int64))
    shape = GraphShape(choices.dataset, choices.model.attributes)
    zeros: dict[str, dict] = {}
    for (owner, name), rows in shape.attributes.items():
        zeros.setdefault(name, {})[owner] = np.zeros((1, *rows.shape[1:]))
    engine.answer(Request(first, additions=shape.additions(None, edges, engine.node_type, zeros)))


def _bound_socket(host: str, port: int, has_token: bool) -> socket.socket:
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
        return _reserved(family, address)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from None


def _reserved(family: socket.AddressFamily, address: tuple) -> socket.socket:
    """Binds so that no other server can, although this one does not listen until it is ready."""
    bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        bound.bind(address)
    except OSError:
        # Listening succeeds only if nothing but an earlier server's closed connections is there.
        socket.create_server(address, family=family).close()
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return bound


def _cannot_listen(host: str, port: int, error: Exception) -> InputError:
    cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
    return InputError(f"cannot listen on {host}, port {port}: {cause}")


def _allow_files(count: int) -> None:
    """Each connection is an open file, and the usual limit is 1,024."""
    import resource  # Windows has none

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class _Listener:
    def __init__(self, settings: ServeSettings) -> None:
        self._settings = settings
        self._idle_since: dict[Any, float | None] = {}
        """Has each open connection, with None while one of its requests is being handled."""
        self._spare: set[Any] = set()
        """These are beyond the limit. They are accepted so that probes are still answered."""
        self._silent: dict[Any, None] = {}
        """Those of them that have sent no request yet, oldest first."""

    async def run(
        self, bound: socket.socket, engine: Engine, questions: QuestionReader, token: str | None
    ) -> None:
        loop, (host, port, *_) = asyncio.get_running_loop(), bound.getsockname()
        is_loopback = ip_address(host).is_loopback
        self._endpoint = endpoint = Endpoint(
            self._settings, engine, questions, token, is_loopback, self._connections
        )
        (quiet := logging.Logger("http")).disabled = True  # a client's garbage is not our error
        self._http = _Http(
            self._handle,
            access_log=None,
            logger=quiet,
            auto_decompress=False,
            handler_cancellation=True,
        )
        self._http.forget = self._forget
        if current_thread() is main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                loop.add_signal_handler(number, endpoint.stop)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # for the next server's sake
        try:
            server = await loop.create_server(self._accept, sock=bound, backlog=_BACKLOG)
        except OSError as error:
            raise _cannot_listen(host, port, error) from None
        log.info(
            "Serving %s on http://%s:%d",
            self._settings.name,
            f"[{host}]" if ":" in host else host,
            port,
        )
        while not (
            await asyncio.wait([endpoint.stopped], timeout=min(1, self._settings.idle_timeout / 4))
        )[0]:
            self._close_idle(self._settings.idle_timeout)
        server.close()
        while self._idle_since:  # each request in flight is answered, or times out
            self._close_idle(0)
            await asyncio.sleep(0.02)
        if failure := endpoint.stopped.result():
            raise failure

    def _connections(self) -> int:
        return len(self._idle_since) - len(self._spare)

    def _accept(self) -> asyncio.BaseProtocol:
        connection = self._http()
        if self._connections() >= self._settings.max_connections:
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
            self._endpoint.count_refused_connection()
            transport.write(_TOO_MANY_CONNECTIONS)
            transport.close()

    def _forget(self, connection: Any) -> None:
        self._idle_since.pop(connection, None)
        self._spare.discard(connection)
        self._silent.pop(connection, None)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection, idle_since = request.protocol, self._idle_since
        if connection in idle_since:
            idle_since[connection] = None
        if is_spare := connection in self._spare:
            self._silent.pop(connection, None)
        try:
            return await self._endpoint.handle(request, is_spare)
        finally:
            if connection in idle_since:
                idle_since[connection] = time.monotonic()

    def _close_idle(self, seconds: float) -> None:
        """A connection that sends its headers a byte at a time is idle too."""
        now = time.monotonic()
        for connection, since in list(self._idle_since.items()):
            if since is None or now - since < seconds:
                continue
            if not (transport := connection.transport):
                self._forget(connection)
            elif not transport.get_write_buffer_size():
                transport.close()
            elif now - since >= self._settings.idle_timeout:  # it is not reading its answer
                transport.abort()


class _Http(web.Server):
    forget: Any

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self.forget(handler)
