"""Sends HTTP/1.1 requests from an event loop, one at a time on each of a pool's connections."""

import asyncio
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from threading import Thread
from typing import NamedTuple, cast

import httptools

from rgat_bench.endpoints.protocol import JSON_LENGTH

_READ_BYTES = 1 << 18
_FIRST_FINAL_STATUS = 200
_JSON_LENGTH = JSON_LENGTH.lower().encode()
_FRAMING = b"content-length", b"transfer-encoding"


class Address(NamedTuple):
    host: str
    port: int
    tls_name: str | None
    """With TLS, the certificate must be for this name."""


class Reply(NamedTuple):
    status: int
    body: bytes
    json_length: str | None
    seconds: float


class NoReply(NamedTuple):
    cause: str


Outcome = Reply | NoReply
Exchange = tuple[bytes, Callable[[Outcome], None]]
"""Is a whole request, and a function that the loop calls once with the outcome."""


class ConnectionPool:
    """Has a thread for its loop. Nothing that it is given to run there may raise or block."""

    def __init__(self, address: Address, size: int, timeout: float) -> None:
        self._address = address
        self._size = size
        self._timeout = timeout
        self._tls = ssl.create_default_context() if address.tls_name else None
        self._waiting = deque[Iterator[Exchange]]()
        self._is_woken = False
        self._connections = set[_Connection]()
        self._idle = list[_Connection]()
        self.buffer = memoryview(bytearray(_READ_BYTES))
        """All connections read into this, since each parses what it has read at once."""
        self.loop = asyncio.new_event_loop()
        self._closed = self.loop.create_future()
        self._thread = Thread(target=self._run, name="http client", daemon=True)
        self._thread.start()

    def submit(self, exchanges: Iterator[Exchange]) -> None:
        """Any thread may call this. The loop takes each exchange once a connection is free."""
        self._waiting.append(exchanges)
        if not self._is_woken:
            self._is_woken = True
            with suppress(RuntimeError):  # LoadGen goes on issuing after a failed run has closed us
                self.loop.call_soon_threadsafe(self._wake)

    def close(self) -> None:
        """Ends the exchanges that are under way, and drops the rest."""
        self.loop.call_soon_threadsafe(self._closed.set_result, None)
        self._thread.join()

    def release(self, connection: "_Connection") -> None:
        self._idle.append(connection)
        self._send_waiting()

    def forget(self, connection: "_Connection") -> None:
        self._connections.discard(connection)
        if connection in self._idle:
            self._idle.remove(connection)
        self._send_waiting()

    def _wake(self) -> None:
        self._is_woken = False  # before it looks, so that no submission is missed
        self._send_waiting()

    def _send_waiting(self) -> None:
        while self._waiting and (self._idle or len(self._connections) < self._size):
            if not (exchange := next(self._waiting[0], None)):
                self._waiting.popleft()
            elif self._idle:
                self._idle.pop().send(exchange)
            else:
                self._connections.add(connection := _Connection(self))
                connection.open(self._address, self._tls, exchange)

    def _run(self) -> None:
        self.loop.run_until_complete(self._watch())
        self.loop.close()

    async def _watch(self) -> None:
        """One timer serves all requests, since a timer for each would slow them."""
        while not self._closed.done():
            now = time.monotonic()
            for connection in list(self._connections):
                if connection.is_busy and now - connection.start >= self._timeout:
                    connection.end(f"it timed out after {self._timeout:g} s")
            oldest = min((each.start for each in self._connections if each.is_busy), default=now)
            await asyncio.wait([self._closed], timeout=oldest + self._timeout - now)
        self._size = 0  # so that nothing more is sent
        self._idle.clear()
        for connection in list(self._connections):
            connection.end("the client has been closed")
        await asyncio.gather(
            *asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True
        )
        await asyncio.sleep(0)  # a transport closes its socket in the loop's next turn


class _Connection(asyncio.BufferedProtocol):
    """The loop calls the methods of its base class, and the parser those that begin with `on_`."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._parser = httptools.HttpResponseParser(self)
        self._transport: asyncio.Transport | None = None
        self._receive: Callable[[Outcome], None] | None = None
        self._reply: Reply | None = None
        self._pieces: list[bytes] = []
        self._json_length: str | None = None
        self._has_length = False
        self._ends_at_close = False
        self._is_reusable = True
        self.start = 0.0

    @property
    def is_busy(self) -> bool:
        return self._receive is not None

    def open(self, address: Address, tls: ssl.SSLContext | None, first: Exchange) -> None:
        async def connect() -> None:
            try:
                transport, _ = await self._pool.loop.create_connection(
                    lambda: self, address.host, address.port, ssl=tls, server_hostname=name
                )
            except (OSError, ValueError) as error:
                self.end(f"cannot connect: {str(error) or type(error).__name__}")
            else:
                transport.write(message)

        name = address.tls_name
        message, self._receive = first
        self.start = time.monotonic()
        self._opening = self._pool.loop.create_task(connect())

    def send(self, exchange: Exchange) -> None:
        assert self._transport
        message, self._receive = exchange
        self.start = time.monotonic()
        self._transport.write(message)

    def end(self, cause: str) -> None:
        self._is_reusable = False
        self._finish(NoReply(cause))

    def _finish(self, outcome: Outcome) -> None:
        receive = self._receive
        self._receive = self._reply = None
        if receive:
            receive(outcome)
        if self._is_reusable:
            self._pool.release(self)
            return
        self._opening.cancel()
        if self._transport:
            self._transport.abort()
            self._transport = None
        self._pool.forget(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._pool.buffer

    def buffer_updated(self, nbytes: int) -> None:
        if not self._receive:  # such as a 408 before the server closes an idle connection
            self.end("nothing was asked")
            return
        try:
            self._parser.feed_data(self._pool.buffer[:nbytes])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.end(f"what it sent is not an HTTP response: {error}")
            return
        if self._reply:
            self._finish(self._reply)

    def eof_received(self) -> None:
        self.connection_lost(None)  # the loop would call that only after a request might be sent

    def connection_lost(self, error: Exception | None) -> None:
        if not self._transport:  # either `end` has closed it, or `open` reports the failure
            return
        self._is_reusable = False
        if self._ends_at_close and not error:
            self.on_message_complete()
        self._finish(self._reply or NoReply("it closed the connection"))

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == _JSON_LENGTH:
            self._json_length = value.decode("latin-1").strip()
        elif name in _FRAMING:
            self._has_length = True

    def on_headers_complete(self) -> None:
        self._ends_at_close = not self._has_length
        if not self._parser.should_keep_alive():
            self._is_reusable = False

    def on_body(self, body: bytes) -> None:
        self._pieces.append(body)

    def on_message_complete(self) -> None:
        status = self._parser.get_status_code()
        if self._reply:  # a second reply, so later ones could not be matched with their requests
            self._is_reusable = False
        elif status >= _FIRST_FINAL_STATUS:
            seconds = time.monotonic() - self.start
            self._reply = Reply(status, b"".join(self._pieces), self._json_length, seconds)
        self._pieces.clear()
        self._json_length = None
        self._has_length = self._ends_at_close = False
