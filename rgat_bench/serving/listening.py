"""Opens the engine and the socket, and stops without dropping a request."""

import asyncio
import gc
import signal
import socket
from contextlib import closing, suppress
from dataclasses import replace
from ipaddress import ip_address
from threading import current_thread, main_thread

import numpy as np

from rgat_bench.endpoints import protocol
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.requests import Request
from rgat_bench.engine.resolve import resolve
from rgat_bench.errors import InputError
from rgat_bench.graph.links import BestTargets, PairScores, Wanted
from rgat_bench.graph.shape import GivenChange, GraphShape
from rgat_bench.host.devices import on_the_first_gpu
from rgat_bench.records.progress import log
from rgat_bench.serving.connections import Connections
from rgat_bench.serving.endpoint import Endpoint
from rgat_bench.serving.questions import QuestionReader
from rgat_bench.serving.settings import ServeSettings

_BACKLOG, _SPARE_FILES = 1024, 256


def run_server(settings: ServeSettings) -> None:
    """The address is taken first, so that a mistake there does not wait for the graph to load."""
    token = protocol.token_from_environment()
    with closing(_bound_socket(settings.host, settings.port, bool(token))) as bound:
        choices = resolve(
            settings.for_engine(offers_every_task=True), owns_process=True, is_lasting=True
        )
        questions = QuestionReader(choices, settings)
        # This thread runs the event loop, so the engine needs all of its own.
        with on_the_first_gpu():
            engine = Engine(replace(choices, owns_process=False))
        with closing(engine):
            _warm_up(engine, questions.usual_candidates)
            _allow_files(2 * settings.max_connections + _SPARE_FILES)
            gc.freeze()  # scanning torch's objects would stall every request for 0.3 s
            try:
                asyncio.run(_listen(settings, bound, engine, questions, token))
            finally:
                gc.unfreeze()


def _warm_up(engine: Engine, candidates: np.ndarray | None) -> None:
    """Compiles the kernels now, so that no request waits for that."""
    choices = engine.choices
    first = np.zeros(1, np.int64)
    wanted: list[Wanted | None] = [None]
    if choices.given.asks_for_links or choices.inputs.is_its_own_encoder:
        engine.answer(Request(np.zeros((1, 2), np.int64), wanted=PairScores()))
        if choices.links.decoder and choices.links.outputs == 1:
            wanted.append(BestTargets(1, candidates=candidates))
    for each in wanted:
        engine.answer(Request(first, wanted=each))
    if choices.keeps_output:  # a request with additions makes a whole pass, and compiles nothing
        return
    edges = dict.fromkeys(choices.dataset.schema.relations, np.zeros((2, 1), np.int64))
    shape = GraphShape(choices.dataset, choices.model.attributes)
    zeros: dict[str, dict] = {}
    for (owner, name), rows in shape.attributes.items():
        zeros.setdefault(name, {})[owner] = np.zeros((1, *rows.shape[1:]))
    additions = shape.additions(
        GivenChange(None, edges, zeros), engine.node_type, shape.node_counts
    )
    for each in wanted:
        engine.answer(Request(first, additions=additions, wanted=each))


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


async def _listen(
    settings: ServeSettings,
    bound: socket.socket,
    engine: Engine,
    questions: QuestionReader,
    token: str | None,
) -> None:
    loop = asyncio.get_running_loop()
    host, port, *_ = bound.getsockname()
    connections = Connections(settings.max_connections, settings.idle_timeout)
    endpoint = Endpoint(
        settings, engine, questions, token, ip_address(host).is_loopback, connections
    )
    accept = await connections.acceptor_for(endpoint.application, endpoint.handle)
    if current_thread() is main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, endpoint.stop)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # for the next server's sake
    try:
        server = await loop.create_server(accept, sock=bound, backlog=_BACKLOG)
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    log.info(
        "Serving %s on http://%s:%d", settings.name, f"[{host}]" if ":" in host else host, port
    )
    while not endpoint.stopped.done():
        await asyncio.wait([endpoint.stopped], timeout=min(1, settings.idle_timeout / 4))
        connections.close_idle(settings.idle_timeout)
    server.close()
    while not connections.are_all_closed:  # each request in flight is answered, or times out
        connections.close_idle(0)
        await asyncio.sleep(0.02)
    if failure := endpoint.stopped.result():
        raise failure
