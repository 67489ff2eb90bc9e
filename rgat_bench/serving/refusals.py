"""Defines an answer that says why a request is not served."""

from http import HTTPStatus

from rgat_bench.endpoints import protocol

RETRY_SOON = {"Retry-After": "1"}


class RefusalError(Exception):
    def __init__(
        self, status: HTTPStatus, message: str, headers: dict[str, str] | None = None
    ) -> None:
        self.status = status
        self.message = message
        self.body = protocol.json_body({"error": message})
        self.body.headers.update(headers or {})


def busy() -> RefusalError:
    return RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, "the queue is full", RETRY_SOON)
