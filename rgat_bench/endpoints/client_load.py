"""Tells when our own HTTP client, and not the endpoint, was the limit of a measurement."""

import time

# The event loop has one core, and requests queue for it before it is full.
_BUSY_CORE_SHARE = 0.8
_BUSY_CORE_SHARE_IN_TURN = 0.4  # where requests do not overlap, the client's time adds to each
_BUSY_CONNECTIONS_SHARE = 0.8
_QUEUEING_SLOWDOWN = 1.5  # an endpoint whose answers slow down less than this has room to spare
_VERDICT = "Our client limited this figure, and the endpoint may be faster"


class ClientLoad:
    def __init__(self, connections: int) -> None:
        self._connections = connections
        self._fastest: dict[int, float] = {}
        """The shortest time of any request, by its number of ids."""
        self._restart()

    def add_request(self, ids: int, seconds: float) -> None:
        self._fastest[ids] = fastest = min(seconds, self._fastest.get(ids, seconds))
        self._request_seconds += seconds
        self._unloaded_seconds += fastest

    def take_limit(self) -> str | None:
        """Describes any limit that the client has set since the last call. No test may run."""
        elapsed = time.monotonic() - self._start
        core_share = (time.process_time() - self._cpu_start) / elapsed
        in_flight = self._request_seconds / elapsed
        is_queueing = self._request_seconds > _QUEUEING_SLOWDOWN * self._unloaded_seconds
        self._restart()
        if core_share > (_BUSY_CORE_SHARE if in_flight > 1 else _BUSY_CORE_SHARE_IN_TURN):
            return f"{_VERDICT}: the client was computing for {min(1, core_share):.0%} of the time."
        has_every_connection_busy = in_flight > _BUSY_CONNECTIONS_SHARE * self._connections
        if has_every_connection_busy and not is_queueing:
            return (
                f"{_VERDICT}: all {self._connections:,} connections were busy; raise --connections."
            )
        return None

    def _restart(self) -> None:
        self._start = time.monotonic()
        self._cpu_start = time.process_time()
        self._request_seconds = self._unloaded_seconds = 0.0
