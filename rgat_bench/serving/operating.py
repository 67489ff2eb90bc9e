"""Loads the model, loads it again after SIGHUP, and stops after SIGTERM."""

import gc
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, closing, contextmanager
from threading import current_thread, main_thread
from typing import TYPE_CHECKING

from rgat_bench.errors import explained
from rgat_bench.records.progress import log
from rgat_bench.serving.grouping import UpdateQueue
from rgat_bench.serving.listening import Listener
from rgat_bench.serving.logs import server_log
from rgat_bench.serving.settings import ServeSettings

if TYPE_CHECKING:
    from rgat_bench.serving.served import Served

# A signal does not end a wait if it comes just before it, or goes to another thread.
_SIGNAL_SECONDS = 0.1


def run_server(settings: ServeSettings) -> None:
    """The address is taken first, so that a mistake there does not wait for the graph to load."""
    with server_log(settings.log_format), ExitStack() as stack:
        if settings.warm_up_only:
            _loaded(settings).engine.close()
            log.info("The kernels have been compiled.")
            return
        hang_ups: list[None] = []  # a handler must take no lock, which rules out an Event
        stack.enter_context(_handling(lambda: hang_ups.append(None), signal.SIGHUP))
        operator = stack.enter_context(closing(_Operator(settings)))
        listener = operator.listener
        served = operator.open()
        # A signal must not end the process from the moment that it is ready.
        stack.enter_context(_handling(operator.stop, signal.SIGTERM, signal.SIGINT))
        operator.start(served)
        del served  # a reload frees it
        host = f"[{listener.host}]" if ":" in listener.host else listener.host
        log.info("Serving %s on http://%s:%d", settings.name, host, listener.port)
        while not wait([listener.ended], _SIGNAL_SECONDS).done:
            if hang_ups and not listener.endpoint.stopped.done():
                hang_ups.clear()
                operator.reload()
        listener.ended.result()
        log.info("The server has stopped.")


class _Stopped(KeyboardInterrupt):
    """Gives up a reload. Loading cleans up after Ctrl-C, and so after this."""


class _Operator:
    def __init__(self, settings: ServeSettings) -> None:
        self._settings = settings
        self._is_reloading = False
        self.listener = Listener(settings)
        self._endpoint = self.listener.endpoint
        log.info("Listening on port %d. The model is loading.", self.listener.port)

    def open(self) -> "Served":
        if folder := self._settings.state:
            from rgat_bench.serving.state.updating import Updater

            limit = self._settings.max_queue
            self._endpoint.updates = UpdateQueue(Updater(folder), limit, self._endpoint.stop)
        return _loaded(self._settings)

    def start(self, served: "Served") -> None:
        version = self._deploy(served, self._settings.state_from)
        log.info("The model's version is %s.", version, extra=_fields("start", version=version))

    def stop(self) -> None:
        """Is a signal's handler, so it runs on the thread that reloads."""
        self.listener.stop()
        if self._is_reloading:
            self._is_reloading = False
            raise _Stopped

    def reload(self) -> None:
        earlier = self._endpoint.deployment
        assert earlier
        log.info("Reloading the model.", extra=_fields("reload"))
        try:
            version = self._deploy(self._reloaded(), None)
        except _Stopped:
            log.info("The reload was given up, because the server is stopping.")
            return
        except Exception as error:
            self._endpoint.metrics.reloads.labels("failed").inc()
            version = earlier.served.version
            message = "The reload failed, so version %s goes on serving: %s"
            log.warning(
                message, version, explained(error), extra=_fields("reload failed", version=version)
            )
            return
        while earlier.requests:
            time.sleep(0.01)
        earlier.served.engine.close()
        del earlier
        _collect_and_freeze()
        self._endpoint.metrics.reloads.labels("done").inc()
        log.info("Version %s is serving.", version, extra=_fields("reloaded", version=version))

    def close(self) -> None:
        self.listener.stop()
        self.listener.ended.exception()
        if updates := self._endpoint.updates:
            updates.updater.close()
        if deployment := self._endpoint.deployment:
            deployment.served.engine.close()
        gc.unfreeze()

    def _reloaded(self) -> "Served":
        self._is_reloading = True
        try:
            return _loaded(self._settings)
        finally:
            self._is_reloading = False

    def _deploy(self, served: "Served", first_change: int | None) -> str:
        def switch() -> None:
            gc.freeze()  # scanning torch's objects would stall every request for 0.3 s
            self.listener.call(self._endpoint.switch_to(served))

        try:
            if updates := self._endpoint.updates:
                updates.updater.follow(served, first_change, switch)
            else:
                switch()
        except BaseException:
            served.engine.close()
            raise
        return served.version


def _loaded(settings: ServeSettings) -> "Served":
    from rgat_bench.serving.served import Served  # this imports torch, which takes seconds

    return Served(settings)


def _collect_and_freeze() -> None:
    """The earlier version's cycles were frozen, and would keep its graph for ever."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def _fields(event: str, **more: str) -> dict[str, dict[str, str]]:
    return {"fields": {"event": event, **more}}


@contextmanager
def _handling(handle: Callable[[], None], *numbers: signal.Signals) -> Iterator[None]:
    """Only the main thread can have handlers."""
    is_main = current_thread() is main_thread()
    earlier = {n: signal.signal(n, lambda *_: handle()) for n in (numbers if is_main else ())}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
