"""Asks an endpoint of the Open Inference Protocol, so that LoadGen can measure and score it."""

import json
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import numpy as np
from pydantic import Field, PositiveFloat

from rgat_bench.endpoints import protocol
from rgat_bench.endpoints.client_load import ClientLoad
from rgat_bench.errors import InputError, RunError
from rgat_bench.graph.links import BestTargets, PairScores, Wanted
from rgat_bench.options.settings import Settings, option

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse

_OK = 200
_UNAUTHORISED = 401
_MAX_QUOTED = 300


class HttpOptions(Settings):
    url: str | None = option(None, "the endpoint, such as http://127.0.0.1:8000")
    name: str = option(protocol.DEFAULT_NAME, "the model's name at the endpoint")
    connections: Annotated[int, Field(gt=0, le=1024)] = option(64, "the most requests in flight")
    timeout: PositiveFloat = option(30.0, "the seconds to wait for an answer before the run fails")


def check_url(given: str | None) -> None:
    from urllib3.util import parse_url

    try:
        url = parse_url(given or "")
    except ValueError:
        raise InputError("--url is not a URL") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError("--backend http needs a --url, such as http://127.0.0.1:8000")
    if url.auth or url.query:  # results record the URL
        raise InputError(
            f"--url takes no password or query; put a token in {protocol.TOKEN_VARIABLE}"
        )


class EndpointClient:
    """It follows no redirect, uses no proxy, and never tries a request again."""

    def __init__(self, options: Mapping[str, Any], wanted: Wanted | None = None) -> None:
        """Takes the values of `HttpOptions`, and asks the endpoint for a first answer."""
        import urllib3

        self._url = options["url"]
        self._takes_pairs = isinstance(wanted, PairScores)
        self._other_inputs = _inputs_for(wanted) if isinstance(wanted, BestTargets) else {}
        self._usual_output = protocol.TARGETS if self._other_inputs else protocol.OUTPUT
        usual = {
            "name": protocol.PAIRS if self._takes_pairs else protocol.IDS,
            "datatype": "INT64",
            "shape": [-1],
        }
        self.concurrency = options["connections"]
        self._pool = urllib3.connection_from_url(
            self._url, maxsize=self.concurrency, timeout=options["timeout"], retries=False
        )
        self._errors = urllib3.exceptions.HTTPError
        token = protocol.token_from_environment()
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        root = (urllib3.util.parse_url(self._url).path or "").rstrip("/").removesuffix(
            "/v2"
        ) + "/v2"
        self._model_path = f"{root}/models/{quote(options['name'], safe='')}"
        self._load = ClientLoad(self.concurrency)
        try:
            self._server, model = (self._metadata(path) for path in (root, self._model_path))
            self._wants_binary = protocol.BINARY_EXTENSION in (self._server.get("extensions") or ())
            # KServe and MLServer list no tensors unless the model's author has described them.
            self._input = _tensor(model.get("inputs") or [usual], str(usual["name"]), "input")
            listed = model.get("outputs")
            self._output_name = (
                _tensor(listed, self._usual_output, "output")["name"] if listed else None
            )
            self._id_type = protocol.DATATYPES[self._input["datatype"]]
            self._id_shape = (-1, *[1] * (len(self._input["shape"]) - 1))
            if self._id_type.kind not in "iu":
                raise InputError(
                    f"{self._url} takes ids as {self._input['datatype']}, and a run sends the "
                    "nodes' numbers; serve it without --id-attribute"
                )
            first = self.predict(np.zeros((1, 2) if self._takes_pairs else 1, np.int64))
        except RunError as error:
            raise InputError(str(error)) from None
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{self._url} does not give the protocol's metadata: {error!r}"
            ) from None
        self.outputs = first.shape[1] if first.ndim == 2 else None
        """The width of the endpoint's logits. It is None if the endpoint gives classes."""

    def predict(self, seeds: np.ndarray) -> np.ndarray:
        ids = (seeds.T if self._takes_pairs else seeds.reshape(self._id_shape)).astype(
            self._id_type
        )
        name = self._output_name
        body = protocol.write_request(
            {self._input["name"]: ids} | self._other_inputs, name, self._wants_binary
        )
        start = time.monotonic()
        response = self._send("POST", f"{self._model_path}/infer", body)
        self._load.add_request(len(seeds), time.monotonic() - start)
        try:
            tensors = protocol.read_response(
                response.data, response.headers.get(protocol.JSON_LENGTH)
            )
            if not name:
                listed = [{"name": each} for each in tensors]
                name = _tensor(listed, self._usual_output, "output")["name"]
            output = tensors[name]
        except (InputError, KeyError) as error:
            raise RunError(f"{self._url} gave an answer that cannot be read: {error}") from None
        if output.dtype.kind != "f" and not self._other_inputs:
            return output.reshape(-1)
        return output[:, None] if output.ndim == 1 else output

    def take_client_limit(self) -> str | None:
        return self._load.take_limit()

    def describe(self) -> dict[str, str]:
        return {"endpoint": f"{self._server.get('name')} {self._server.get('version')}"}

    def close(self) -> None:
        self._pool.close()

    def _metadata(self, path: str) -> Any:
        return json.loads(self._send("GET", path, protocol.Body(b"", {})).data)

    def _send(self, method: str, path: str, body: protocol.Body) -> "BaseHTTPResponse":
        headers = self._headers | body.headers
        try:
            response = self._pool.urlopen(
                method, path, body.content or None, headers, redirect=False
            )
        except self._errors as error:
            raise RunError(f"{self._url} did not answer: {error}") from None
        if response.status != _OK:
            text = ascii(response.data[:_MAX_QUOTED].decode(errors="replace"))
            hint = f"; set {protocol.TOKEN_VARIABLE}" if response.status == _UNAUTHORISED else ""
            raise RunError(f"{self._url} answered {path} with {response.status}: {text}{hint}")
        return response


def _inputs_for(wanted: BestTargets) -> dict[str, np.ndarray]:
    inputs = {protocol.K: np.array([wanted.k])}
    if wanted.include_known:
        inputs[protocol.INCLUDE_KNOWN] = np.array([True])
    if wanted.candidates is not None:
        inputs[protocol.CANDIDATES] = wanted.candidates
    return inputs


def _tensor(listed: list[dict[str, Any]], usual: str, what: str) -> dict[str, Any]:
    named = [tensor for tensor in listed if tensor["name"] == usual] or listed
    if len(named) != 1:
        raise InputError(
            f"the endpoint's model must have one {what}, or one that is called {usual}"
        )
    return named[0]
