"""Reaches a model at an endpoint of the Open Inference Protocol, so that it can be measured."""

import json
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, urlsplit

from pydantic import Field, PositiveFloat

from rgat_bench.endpoints import protocol
from rgat_bench.endpoints.client_connections import Address, ConnectionPool, NoReply, Outcome, Reply
from rgat_bench.errors import InputError, RunError
from rgat_bench.options.settings import Settings, option

_OK = 200
_UNAUTHORISED = 401
_MAX_QUOTED = 300
_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::[0-9]+)?", re.ASCII | re.IGNORECASE)


class HttpOptions(Settings):
    url: str | None = option(None, "the endpoint, such as http://127.0.0.1:8000")
    name: str = option(protocol.DEFAULT_NAME, "the model's name at the endpoint")
    host_header: str | None = option(
        None, "the Host header, by which an ingress finds the endpoint (default: that of --url)"
    )
    requests: Path | None = option(
        None, "replay this file's request bodies, one to a line, instead of a graph's samples"
    )
    connections: Annotated[int, Field(gt=0, le=1024)] = option(64, "the most requests in flight")
    timeout: PositiveFloat = option(30.0, "the seconds to wait for an answer before the run fails")


class Route:
    """Says where requests go. It takes the values of `HttpOptions`, and refuses a bad URL."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        try:
            url = urlsplit(options["url"] or "")
            port = url.port
            own_host = url.netloc if url.netloc.isascii() else url.netloc.encode("idna").decode()
        except ValueError:
            raise InputError("--url is not a URL") from None
        if url.scheme not in _PORTS or not url.hostname:
            raise InputError("--backend http needs a --url, such as http://127.0.0.1:8000")
        if "@" in url.netloc or url.query:  # results record the URL
            raise InputError(
                f"--url takes no password or query; put a token in {protocol.TOKEN_VARIABLE}"
            )
        if not _HOST.fullmatch(own_host):
            raise InputError("--url is not a URL")
        self.host: str = own_host if options["host_header"] is None else options["host_header"]
        if not (named := _HOST.fullmatch(self.host)):
            raise InputError("--host-header must be a host's name, such as model.example.com")
        tls_name = (named[1] or named[2]) if url.scheme == "https" else None
        self.address = Address(url.hostname, _PORTS[url.scheme] if port is None else port, tls_name)
        prefix = quote(url.path, safe="/%:@!$&'()*+,;=")
        self.root = prefix.rstrip("/").removesuffix("/v2") + "/v2"
        self.model = f"{self.root}/models/{quote(options['name'], safe='')}"


class EndpointClient:
    """It follows no redirect, uses no proxy, and never tries a request again."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        """Takes the values of `HttpOptions`, and asks the endpoint for its metadata."""
        route = Route(options)
        self.url: str = options["url"]
        self.concurrency: int = options["connections"]
        token = protocol.token_from_environment()
        self._headers = f"Host: {route.host}\r\nUser-Agent: {protocol.OWN_NAME}\r\n"
        self._headers += f"Authorization: Bearer {token}\r\n" if token else ""
        self._infer_path = f"{route.model}/infer"
        self._infer_head = self._head("POST", self._infer_path)
        self._infer_head += b"Content-Type: application/json\r\nContent-Length: "
        self.pool = ConnectionPool(route.address, self.concurrency, options["timeout"])
        with self.preparing():
            self.server = self._metadata(route.root)
            self.model = self._metadata(route.model)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Nothing has been run yet, so a failure is one of the input. It closes the client."""
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, RunError):
                raise InputError(str(error)) from None
            if isinstance(error, LookupError | TypeError | ValueError | AttributeError):
                message = f"{self.url} does not give the protocol's metadata: {error!r}"
                raise InputError(message) from None
            raise

    def message_for(self, body: bytes) -> bytes:
        """Returns the whole inference request that has this JSON."""
        return b"%b%d\r\n\r\n%b" % (self._infer_head, len(body), body)

    def ask(self, message: bytes) -> Outcome:
        """Waits for the outcome. Any thread but the loop's may call this."""
        outcome = Future[Outcome]()
        self.pool.submit(iter([(message, outcome.set_result)]))
        return outcome.result()

    def accepted(self, outcome: Outcome, path: str | None = None) -> Reply:
        """Raises unless the request, by default one for inference, has succeeded."""
        if isinstance(outcome, NoReply):
            raise RunError(f"{self.url} did not answer: {outcome.cause}")
        if outcome.status != _OK:
            text = ascii(outcome.body[:_MAX_QUOTED].decode(errors="replace"))
            hint = f"; set {protocol.TOKEN_VARIABLE}" if outcome.status == _UNAUTHORISED else ""
            path = path or self._infer_path
            raise RunError(f"{self.url} answered {path} with {outcome.status}: {text}{hint}")
        return outcome

    def describe(self) -> dict[str, str]:
        return {"endpoint": f"{self.server.get('name')} {self.server.get('version')}"}

    def close(self) -> None:
        self.pool.close()

    def _metadata(self, path: str) -> dict[str, Any]:
        outcome = self.ask(self._head("GET", path) + b"\r\n")
        return {**json.loads(self.accepted(outcome, path).body)}

    def _head(self, method: str, path: str) -> bytes:
        return f"{method} {path} HTTP/1.1\r\n{self._headers}".encode()
