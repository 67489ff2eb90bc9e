"""Answers each HTTP request, or refuses it quickly. Every error has the protocol's JSON form."""

import asyncio
import hmac
import re
import time
import traceback
from collections.abc import Callable
from functools import lru_cache, partial
from http import HTTPStatus
from ipaddress import ip_address

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler

from rgat_bench import __version__
from rgat_bench.endpoints import protocol
from rgat_bench.endpoints.protocol import TooManyError
from rgat_bench.engine.engine import Engine
from rgat_bench.errors import InputError, RunError, quoted
from rgat_bench.models.base import Model
from rgat_bench.records.progress import log
from rgat_bench.serving.answering import Answerer
from rgat_bench.serving.connections import TOO_MANY_CONNECTIONS, Connections
from rgat_bench.serving.metrics import Metrics
from rgat_bench.serving.questions import Question, QuestionReader
from rgat_bench.serving.settings import ServeSettings

RETRY_SOON = {"Retry-After": "1"}
_PROBES = "/v2/health/live", "/v2/health/ready"
_LARGE_BODIES = 16  # the requests in the queue may have this many times --max-body between them
_QUEUED_OUTPUT_BYTES = 1 << 30
_MAX_ANSWER_BYTES = 1 << 27  # in float32
_HOST = re.compile(r"(?:\[(.*)\]|([^:]*))(?::\d*)?")


class RefusalError(Exception):
    def __init__(
        self, status: HTTPStatus, message: str, headers: dict[str, str] | None = None
    ) -> None:
        self.status = status
        self.body = protocol.json_body({"error": message})
        self.body.headers.update(headers or {})


class Endpoint:
    def __init__(
        self,
        settings: ServeSettings,
        engine: Engine,
        questions: QuestionReader,
        token: str | None,
        is_loopback: bool,
        connections: Connections,
    ) -> None:
        self._settings = settings
        self._questions = questions
        self._is_loopback = is_loopback
        self._token = token.encode() if token else None
        self._has_workers = engine.choices.has_workers
        self._answerer = Answerer(engine)
        self._max_body = round(1e6 * settings.max_body)
        self._engine = engine
        self._models = {questions.usual_type: engine.choices.model}
        self.queued = self._body_bytes = self._output_bytes = 0
        self._connections = connections
        self._metrics = Metrics(lambda: self.queued, connections.count)
        connections.on_refusal = self._metrics.refused_connections.inc
        self.stopped = asyncio.get_running_loop().create_future()
        """Its result is None after a signal, or the error that has ended the workers."""
        model = f"/v2/models/{settings.name}"
        self._infer_path = f"{model}/infer"
        server = {
            "name": "rgat-bench",
            "version": __version__,
            "extensions": [protocol.BINARY_EXTENSION],
        }
        platform = f"rgat_bench_{engine.choices.backend_name}"
        pages: dict[str, dict] = {
            "/v2": server,
            _PROBES[0]: {"live": True},
            _PROBES[1]: {"live": True, "ready": True},
            model: {"name": settings.name, "platform": platform, **questions.tensors()},
            f"{model}/ready": {"name": settings.name, "ready": True},
        }
        self.application = web.Application()
        router = self.application.router
        router.add_post(self._infer_path, self._infer, expect_handler=_continue_later)
        router.add_get("/metrics", partial(_show, self._metrics.body))
        for path, page in pages.items():
            for spelling in (path, f"{path}/"):
                router.add_get(spelling, partial(_show, partial(protocol.json_body, page)))

    def stop(self, error: RunError | None = None) -> None:
        if not self.stopped.done():
            self.stopped.set_result(error)

    async def handle(self, route: Handler, request: web.Request) -> web.StreamResponse:
        """Goes around the application's routing, as a middleware would at a higher cost.

        A spare connection is beyond the limit, and gets one answer that needs no model.
        """
        is_inference = request.path == self._infer_path
        is_spare = self._connections.begin_request(request.protocol)
        try:
            self._admit(request)
            if is_spare and is_inference and request.method == "POST":
                self._metrics.refused_connections.inc()
                raise RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, TOO_MANY_CONNECTIONS, RETRY_SOON)
            response = await route(request)
        except Exception as error:
            refusal = self._refusal_for(error, request.path)
            response = _response(refusal.body, refusal.status)
        finally:
            self._connections.end_request(request.protocol)
        if is_inference:
            self._metrics.requests_with(response.status).inc()
        if is_spare or self.stopped.done():
            response.force_close()
        return response

    def _admit(self, request: web.BaseRequest) -> None:
        # A web page can reach loopback under a name of its own, which it must then send.
        if self._is_loopback and not _is_own_host(
            request.headers.get("Host", ""), self._settings.host
        ):
            raise RefusalError(HTTPStatus.FORBIDDEN, "this server answers only to loopback's names")
        if self._token and request.path not in _PROBES:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.strip().encode(errors="replace"), self._token)
            if scheme.lower() != "bearer" or not is_right:
                challenge = {"WWW-Authenticate": "Bearer"}
                raise RefusalError(
                    HTTPStatus.UNAUTHORIZED, "this needs the bearer token", challenge
                )
        if self.stopped.done():
            raise RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, "the server is stopping", RETRY_SOON)

    async def _infer(self, request: web.BaseRequest) -> web.StreamResponse:
        start = time.monotonic()
        settings = self._settings
        output_bytes = 0
        if (request.content_length or 0) > self._max_body:
            raise self._too_large()
        if self.queued >= settings.max_queue:
            raise _busy()
        self.queued += 1
        body = bytearray()
        try:
            await self._receive(request, body)
            asked = protocol.read_request(bytes(body), request.headers.get(protocol.JSON_LENGTH))
            node_type = self._questions.node_type_in(asked.inputs)
            model = self._models.get(node_type) or await self._opened(node_type)
            question = self._questions.read(asked.inputs, model)
            asked.require_among(question.output_names)
            self._output_bytes += (output_bytes := self._room_for_answer(question))
            rows = await self._answerer.answer(question.request)
            answer = protocol.write_response(settings.name, asked, question.outputs(rows))
            if isinstance(answer, protocol.LongBody):
                response = await self._send_in_time(request, answer)
            else:
                response = _response(answer)
        finally:
            self.queued -= 1
            self._body_bytes -= len(body)
            self._output_bytes -= output_bytes
        self._metrics.ids.inc(len(rows))
        self._metrics.seconds.observe(time.monotonic() - start)
        return response

    async def _opened(self, node_type: str) -> Model:
        """Other requests go on while another type's backend is prepared."""
        self._models[node_type] = await asyncio.to_thread(self._engine.model_for, node_type)
        return self._models[node_type]

    def _room_for_answer(self, question: Question) -> int:
        count = len(question.request.ids)
        if count > (most := max(1, _MAX_ANSWER_BYTES // question.row_bytes)):
            raise TooManyError(
                f"the outputs are so wide that a request may have at most {most:,} ids"
            )
        needed = 2 * count * question.row_bytes  # the batches' outputs, and then the whole
        if self._output_bytes and self._output_bytes + needed > _QUEUED_OUTPUT_BYTES:
            raise _busy()
        return needed

    async def _receive(self, request: web.BaseRequest, body: bytearray) -> None:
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

    async def _rest_of(self, request: web.BaseRequest, body: bytearray) -> None:
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while piece := await request.content.readany():
            self._take(piece, body)

    def _take(self, piece: bytes, body: bytearray) -> None:
        """A request is charged for the bytes that have arrived, whatever it has announced."""
        if len(body) + len(piece) > self._max_body:
            raise self._too_large()
        if self._body_bytes + len(piece) > _LARGE_BODIES * self._max_body:
            raise _busy()
        body += piece
        self._body_bytes += len(piece)

    async def _send_in_time(
        self, request: web.BaseRequest, answer: protocol.LongBody
    ) -> web.StreamResponse:
        """A large answer keeps its place in the queue until the client has taken it."""
        response = web.StreamResponse(headers=answer.headers)

        async def send() -> None:
            await response.prepare(request)
            for piece in answer.pieces:
                await response.write(piece)
                await asyncio.sleep(0)  # other connections go on meanwhile
            await response.write_eof()

        try:
            await asyncio.wait_for(send(), self._settings.idle_timeout)
        except (asyncio.TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()
        return response

    def _too_large(self) -> TooManyError:
        return TooManyError(f"a request may have at most {self._settings.max_body:g} MB")

    def _refusal_for(self, error: Exception, path: str) -> RefusalError:
        if isinstance(error, RefusalError):
            return error
        if isinstance(error, web.HTTPNotFound):
            model = f"the model is {self._settings.name}, with no versions"
            message = f"there is no {quoted(path)}; {model}"
            return RefusalError(HTTPStatus.NOT_FOUND, message)
        if isinstance(error, web.HTTPMethodNotAllowed):
            methods = sorted(error.allowed_methods)
            allowed = {"Allow": ", ".join(methods)}
            return RefusalError(HTTPStatus.METHOD_NOT_ALLOWED, f"use {methods[0]}", allowed)
        if isinstance(error, InputError):
            is_large = isinstance(error, TooManyError)
            status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE if is_large else HTTPStatus.BAD_REQUEST
            return RefusalError(status, str(error))
        log.warning("A request failed: %s", "".join(traceback.format_exception(error)))
        if isinstance(error, RunError) and self._has_workers:
            self.stop(error)
        return RefusalError(
            HTTPStatus.INTERNAL_SERVER_ERROR, "the model failed; the server's log says why"
        )


async def _show(body: Callable[[], protocol.Body], request: web.Request) -> web.Response:
    return _response(body())


async def _continue_later(request: web.Request) -> None:
    """A client that asks before it sends its body is told to go on only once it is admitted."""


def _response(body: protocol.Body, status: int = HTTPStatus.OK) -> web.Response:
    return web.Response(body=body.content, status=status, headers=body.headers)


def _busy() -> RefusalError:
    return RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, "the queue is full", RETRY_SOON)


@lru_cache(64)
def _is_own_host(header: str, listening: str) -> bool:
    if not (match := _HOST.fullmatch(header.lower())):
        return False
    name = match[1] or match[2] or ""
    try:
        return name in ("localhost", listening.lower()) or ip_address(name).is_loopback
    except ValueError:
        return False
