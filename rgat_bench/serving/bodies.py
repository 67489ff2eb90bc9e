"""Receives requests' bodies, within the limits on their sizes and on their time."""

import asyncio
from http import HTTPStatus

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from rgat_bench.endpoints import protocol
from rgat_bench.errors import InputError
from rgat_bench.serving.refusals import RefusalError, busy
from rgat_bench.serving.settings import ServeSettings

_LARGE_BODIES = 16  # the requests in the queue may have this many times --max-body between them


class BodyReader:
    def __init__(self, settings: ServeSettings) -> None:
        self._settings = settings
        self._max_bytes = round(1e6 * settings.max_body)
        self._held_bytes = 0

    def require_small(self, size: int) -> None:
        if size > self._max_bytes:
            raise protocol.TooManyError(
                f"a request may have at most {self._settings.max_body:g} MB"
            )

    async def read(self, request: web.BaseRequest, body: bytearray) -> protocol.InferRequest:
        """Fills `body`, which must be released afterwards, whatever happens."""
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise InputError("a compressed body is not supported")
        try:
            if request.content.is_eof():
                self._take(request.content.read_nowait(), body)
            else:
                await asyncio.wait_for(self._rest_of(request, body), self._settings.idle_timeout)
        except asyncio.TimeoutError:
            raise RefusalError(
                HTTPStatus.REQUEST_TIMEOUT, "the body did not arrive in time"
            ) from None
        except (HttpProcessingError, web.RequestPayloadError, ConnectionError):
            raise InputError("the body is cut short or malformed") from None
        return protocol.read_request(bytes(body), request.headers.get(protocol.JSON_LENGTH))

    def release(self, body: bytearray) -> None:
        self._held_bytes -= len(body)

    async def _rest_of(self, request: web.BaseRequest, body: bytearray) -> None:
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while piece := await request.content.readany():
            self._take(piece, body)

    def _take(self, piece: bytes, body: bytearray) -> None:
        """A request is charged for the bytes that have arrived, whatever it has announced."""
        self.require_small(len(body) + len(piece))
        if self._held_bytes + len(piece) > _LARGE_BODIES * self._max_bytes:
            raise busy()
        body += piece
        self._held_bytes += len(piece)
