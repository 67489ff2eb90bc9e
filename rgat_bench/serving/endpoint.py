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
from typing import TYPE_CHECKING, Any

from aiohttp import web
from aiohttp.typedefs import Handler

from rgat_bench import __version__
from rgat_bench.endpoints import protocol
from rgat_bench.endpoints.protocol import TooManyError
from rgat_bench.errors import InputError, RunError, quoted
from rgat_bench.records.progress import log
from rgat_bench.serving.answering import Answerer
from rgat_bench.serving.bodies import BodyReader
from rgat_bench.serving.connections import TOO_MANY_CONNECTIONS, Connections
from rgat_bench.serving.grouping import UpdateQueue
from rgat_bench.serving.logs import RefusalLog
from rgat_bench.serving.metrics import Metrics
from rgat_bench.serving.refusals import RETRY_SOON, RefusalError, busy
from rgat_bench.serving.settings import ServeSettings
from rgat_bench.serving.state.journal import JournalError

if TYPE_CHECKING:  # the server answers its probes before torch has been imported
    from rgat_bench.serving.questions import Question
    from rgat_bench.serving.served import Served

_PROBES = "/v2/health/live", "/v2/health/ready"
_QUEUED_OUTPUT_BYTES = 1 << 30
_MAX_ANSWER_BYTES = 1 << 27  # in float32
_HOST = re.compile(r"(?:\[(.*)\]|([^:]*))(?::\d*)?")


class Deployment:
    """Counts the requests that use one version, which may be closed only once it has none."""

    def __init__(self, served: "Served") -> None:
        self.served = served
        self.answerer = Answerer(served.engine)
        self.requests = 0


class Endpoint:
    def __init__(
        self,
        settings: ServeSettings,
        token: str | None,
        is_loopback: bool,
        connections: Connections,
    ) -> None:
        self._settings = settings
        self._is_loopback = is_loopback
        self._token = token.encode() if token else None
        self._bodies = BodyReader(settings)
        self._refusals = RefusalLog()
        self.deployment: Deployment | None = None
        self.updates: UpdateQueue | None = None
        self.queued = self._output_bytes = 0
        self._connections = connections
        self.metrics = Metrics(lambda: self.queued, connections.count)
        connections.on_refusal = self._refuse_connection
        self.stopped = asyncio.get_running_loop().create_future()
        """Its result is None after a signal, or the error that has ended the serving."""
        model = f"/v2/models/{settings.name}"
        self._counters = {f"{model}/infer": self.metrics.requests_with}
        server = {
            "name": protocol.OWN_NAME,
            "version": __version__,
            "extensions": [protocol.BINARY_EXTENSION, "model_configuration"],
        }
        pages: dict[str, Callable[[], dict[str, Any]]] = {
            "/v2": lambda: server,
            _PROBES[0]: lambda: {"live": True},
            _PROBES[1]: lambda: {"live": True, "ready": self._require_ready()},
            model: lambda: self._deployed().served.metadata(),
            f"{model}/ready": lambda: {"name": settings.name, "ready": self._require_ready()},
            f"{model}/config": lambda: self._deployed().served.triton_config(),
        }
        self.application = web.Application()
        router = self.application.router
        router.add_post(f"{model}/infer", self._infer, expect_handler=_continue_later)
        if settings.state:
            self._counters[f"{model}/update"] = self.metrics.updates_with
            router.add_post(f"{model}/update", self._update, expect_handler=_continue_later)
        router.add_get("/metrics", self._show_metrics)
        for path, page in pages.items():
            for spelling in (path, f"{path}/"):
                router.add_get(spelling, partial(_show, page))

    async def switch_to(self, served: "Served") -> None:
        self.deployment = Deployment(served)
        self.metrics.model.info({"version": served.version})

    def stop(self, error: RunError | None = None) -> None:
        if not self.stopped.done():
            self.stopped.set_result(error)

    async def handle(self, route: Handler, request: web.Request) -> web.StreamResponse:
        """Goes around the application's routing, as a middleware would at a higher cost.

        A spare connection is beyond the limit, and gets one answer that needs no model.
        """
        counter = self._counters.get(request.path)
        is_spare = self._connections.begin_request(request.protocol)
        try:
            self._admit(request)
            if is_spare and counter and request.method == "POST":
                self.metrics.refused_connections.inc()
                raise RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, TOO_MANY_CONNECTIONS, RETRY_SOON)
            response = await route(request)
        except Exception as error:
            refusal = self._refusal_for(error, request.path)
            response = _response(refusal.body, refusal.status)
            if request.path not in _PROBES:
                self._refusals.add(refusal.status, quoted(request.path)[1:-1], refusal.message)
        finally:
            self._connections.end_request(request.protocol)
        if counter:
            counter(response.status).inc()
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

    def _deployed(self) -> Deployment:
        """After a signal it goes on serving, since those who have sent a request could not know."""
        if self.stopped.done() and self.stopped.result():
            raise _unavailable("the server is stopping")
        if not self.deployment:
            raise _unavailable("the model is still loading")
        return self.deployment

    def _require_ready(self) -> bool:
        if self.stopped.done():
            raise _unavailable("the server is stopping")
        return bool(self._deployed())

    def _refuse_connection(self) -> None:
        self.metrics.refused_connections.inc()
        self._refusals.add(HTTPStatus.SERVICE_UNAVAILABLE, "a connection", TOO_MANY_CONNECTIONS)

    def _enqueue(self, request: web.BaseRequest) -> None:
        self._deployed()
        self._bodies.require_small(request.content_length or 0)
        if self.queued >= self._settings.max_queue:
            raise busy()
        self.queued += 1

    async def _infer(self, request: web.BaseRequest) -> web.StreamResponse:
        start = time.monotonic()
        output_bytes = 0
        self._enqueue(request)
        body = bytearray()
        deployment = None
        try:
            asked = await self._bodies.read(request, body)
            deployment = self._deployed()  # an earlier one would lack the updates since the switch
            deployment.requests += 1
            served = deployment.served
            node_type = served.questions.node_type_in(asked.inputs)
            if node_type not in served.models:  # other requests go on while its backend is prepared
                served.models[node_type] = await asyncio.to_thread(
                    served.engine.model_for, node_type
                )
            question = served.questions.read(asked, served.models[node_type], served.engine.own_ids)
            asked.require_among(question.output_names)
            self._output_bytes += (output_bytes := self._room_for_answer(question))
            rows = await deployment.answerer.answer(question.request)
            outputs = question.outputs(rows)
            answer = protocol.write_response(self._settings.name, served.version, asked, outputs)
            if isinstance(answer, protocol.LongBody):
                response = await self._send_in_time(request, answer)
            else:
                response = _response(answer)
        finally:
            self.queued -= 1
            self._bodies.release(body)
            self._output_bytes -= output_bytes
            if deployment:
                deployment.requests -= 1
        self.metrics.ids.inc(len(rows))
        self.metrics.answers_by(served.version).inc()
        self.metrics.seconds.observe(time.monotonic() - start)
        return response

    async def _update(self, request: web.BaseRequest) -> web.StreamResponse:
        if "Origin" in request.headers and not self._token:  # any web page can post to loopback
            raise RefusalError(HTTPStatus.FORBIDDEN, "an update from a web page needs a token")
        self._enqueue(request)
        body = bytearray()
        try:
            try:
                asked = await self._bodies.read(request, body)
            finally:
                self.queued -= 1  # updates have a queue of their own, since a reload holds them up
            asked.require_among(())
            assert self.updates
            answer = await self.updates.acknowledged(asked)
        finally:
            self._bodies.release(body)
        return web.Response(body=answer.encode(), content_type="application/json")

    async def _show_metrics(self, request: web.Request) -> web.Response:
        if self.updates:
            self.metrics.last_change.set(self.updates.updater.last_change)
        return _response(self.metrics.body())

    def _room_for_answer(self, question: "Question") -> int:
        count = len(question.request.ids)
        if count > (most := max(1, _MAX_ANSWER_BYTES // question.row_bytes)):
            raise TooManyError(
                f"the outputs are so wide that a request may have at most {most:,} ids"
            )
        needed = 2 * count * question.row_bytes  # the batches' outputs, and then the whole
        if self._output_bytes and self._output_bytes + needed > _QUEUED_OUTPUT_BYTES:
            raise busy()
        return needed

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

    def _refusal_for(self, error: Exception, path: str) -> RefusalError:
        if isinstance(error, RefusalError):
            return error
        if isinstance(error, web.HTTPNotFound):
            model = f"the model is {self._settings.name}, and a URL names no version"
            message = f"there is no {quoted(path)}; {model}"
            return RefusalError(HTTPStatus.NOT_FOUND, message)
        if isinstance(error, web.HTTPMethodNotAllowed):
            methods = sorted(error.allowed_methods)
            allowed = {"Allow": ", ".join(methods)}
            return RefusalError(HTTPStatus.METHOD_NOT_ALLOWED, f"use {methods[0]}", allowed)
        if isinstance(error, JournalError):
            log.warning("An update has changed nothing, because %s.", error)
            message = "the update could not be stored; the server's log says why"
            return RefusalError(HTTPStatus.INSUFFICIENT_STORAGE, message)
        if isinstance(error, InputError):
            is_large = isinstance(error, TooManyError)
            status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE if is_large else HTTPStatus.BAD_REQUEST
            return RefusalError(status, str(error))
        log.warning("A request failed: %s", "".join(traceback.format_exception(error)))
        has_workers = self._settings.scale.asks_for_workers
        if isinstance(error, RunError) and has_workers:
            self.stop(error)
        return RefusalError(
            HTTPStatus.INTERNAL_SERVER_ERROR, "the model failed; the server's log says why"
        )


async def _show(page: Callable[[], dict[str, Any]], request: web.Request) -> web.Response:
    return _response(protocol.json_body(page()))


async def _continue_later(request: web.Request) -> None:
    """A client that asks before it sends its body is told to go on only once it is admitted."""


def _response(body: protocol.Body, status: int = HTTPStatus.OK) -> web.Response:
    return web.Response(body=body.content, status=status, headers=body.headers)


def _unavailable(message: str) -> RefusalError:
    return RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, message, RETRY_SOON)


@lru_cache(64)
def _is_own_host(header: str, listening: str) -> bool:
    if not (match := _HOST.fullmatch(header.lower())):
        return False
    name = match[1] or match[2] or ""
    try:
        return name in ("localhost", listening.lower()) or ip_address(name).is_loopback
    except ValueError:
        return False
