"""Reads a file of request bodies, and sends each to an endpoint as it is."""

import codecs
import hashlib
from pathlib import Path

import numpy as np

from rgat_bench.endpoints import protocol
from rgat_bench.endpoints.client import EndpointClient
from rgat_bench.endpoints.client_connections import Outcome
from rgat_bench.errors import InputError, RunError, reading

_NO_ANSWER = np.zeros(1, np.int64)


class RequestFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path, "a file of request bodies"):
            content = path.read_bytes()
            if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # from PowerShell
                content = content.decode("utf-16").encode()
        lines = (line.removeprefix(codecs.BOM_UTF8).strip() for line in content.splitlines())
        self.bodies = {number: body for number, body in enumerate(lines, 1) if body}
        """Has each body by the number of its line."""
        if not self.bodies:
            raise InputError(f"{path} has no requests")
        for number, body in self.bodies.items():
            try:
                protocol.check_request(body)
            except InputError as error:
                raise InputError(f"{path}, line {number}, is not a request: {error}") from None

    def digest(self) -> str:
        return hashlib.sha256(b"\n".join(self.bodies.values())).hexdigest()


class ReplayedQuestions:
    """Takes one line's number in place of ids. Nothing scores an answer, so it is not read."""

    def __init__(self, client: EndpointClient, file: RequestFile) -> None:
        self._client = client
        self._file = file

    def message_for(self, ids: np.ndarray, moments: np.ndarray | None) -> bytes:
        return self._client.message_for(self._file.bodies[ids.item()])

    def answer_in(self, outcome: Outcome, ids: np.ndarray) -> np.ndarray:
        try:
            self._client.accepted(outcome)
        except RunError as error:
            raise RunError(f"{self._file.path}, line {ids.item()}: {error}") from None
        return _NO_ANSWER
