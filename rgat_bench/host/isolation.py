"""Calls a function in a process of its own.

LoadGen keeps global state, ignores Ctrl-C and cannot abandon a test. Ending its process is the one
clean way out, and it gives every run the same start.
"""

import gc
import logging
import os
import pkgutil
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from threading import Lock, Thread
from types import SimpleNamespace
from typing import Any, NamedTuple

from rgat_bench.errors import InputError, RunError, explained
from rgat_bench.files.folders import scratch_folder
from rgat_bench.records.progress import log

# Faulting in large temporary tensors a small page at a time can halve a stock backend's speed.
_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}
_TO_PARENT: list[Callable[[object], None]] = []
"""Only in a child process does this hold the function that sends a message."""
_RESTART_CAUSE = "RGAT_BENCH_RESTART_CAUSE"
_BOOT = (
    "import sys; descriptor, *sys.path[:] = sys.argv[1:];"
    f"from {__name__} import _serve; _serve(int(descriptor))"
)


class RestartError(RunError):
    """This process is spoilt. A new one can go on, since `restart_cause` tells it what to avoid."""


class _OnCrash(NamedTuple):
    kind: type[Exception] = RunError
    opening: str = ""
    remedy: str = ""


class Isolated:
    """Makes one call in a child process that logs here and keeps temporary files in `scratch`."""

    def __init__(
        self, scratch: Path, inherited: Sequence[int] = (), environment: Mapping[str, str] = {}
    ) -> None:
        self._connection, theirs = Pipe()
        for end in (self._connection, theirs):
            os.set_blocking(end.fileno(), True)  # gevent makes every socket non-blocking
        # The working directory comes last, for `--backend module:factory`.
        command = [sys.executable, "-c", _BOOT, str(theirs.fileno()), *sys.path, str(Path.cwd())]
        with theirs:
            self._child = subprocess.Popen(
                command,
                pass_fds=[theirs.fileno(), *inherited],
                start_new_session=True,
                env={**_HUGE_PAGES, **os.environ, **environment, "TMPDIR": str(scratch)},
            )
        self.pid = self._child.pid

    def call(self, function: str, *arguments: object) -> Any:
        """Calls `module:name`, and ends the process."""
        on_crash = _OnCrash()
        try:
            self._connection.send((function, arguments))
            while isinstance(message := self._connection.recv(), logging.LogRecord | _OnCrash):
                if isinstance(message, _OnCrash):
                    on_crash = message
                elif log.isEnabledFor(message.levelno):
                    log.handle(message)
        except (EOFError, ConnectionError):
            kind, opening, remedy = on_crash
            raise kind(opening + _describe_exit(self._child.wait()) + remedy) from None
        finally:
            self.kill()
            self._connection.close()
        if isinstance(message, Exception):
            raise message
        return message

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS's error if all have exited
            os.killpg(self.pid, signal.SIGKILL)
        self._child.wait()


def refuse_nesting() -> None:
    """Stops a script that a run imports, for its model or backend, from starting runs for ever."""
    if _TO_PARENT:
        raise InputError(
            "a module that the run imports starts a run itself; put that call under "
            '`if __name__ == "__main__":`'
        )


def call_isolated(function: str, *arguments: object) -> Any:
    refuse_nesting()
    with scratch_folder() as scratch:
        return call_in(scratch, function, *arguments)


def call_in(scratch: Path, function: str, *arguments: object) -> Any:
    """Makes the call once more, in a new process, if the first one asks for that."""
    try:
        return Isolated(scratch).call(function, *arguments)
    except RestartError as error:
        second = Isolated(scratch, environment={_RESTART_CAUSE: str(error)})
        return second.call(function, *arguments)


def can_restart() -> bool:
    return bool(_TO_PARENT)


def restart_cause() -> str | None:
    return os.environ.get(_RESTART_CAUSE) if _TO_PARENT else None


@contextmanager
def on_crash(kind: type[Exception], opening: str, remedy: str) -> Iterator[None]:
    """If the process dies within the block, its parent raises this kind of error."""
    for send in _TO_PARENT:
        send(_OnCrash(kind, opening, remedy))
    try:
        yield
    finally:
        for send in _TO_PARENT:
            send(_OnCrash())


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"the process exited with status {status}"
    hint = ", as happens when memory runs out" if -status == signal.SIGKILL else ""
    return f"the process was killed by {signal.Signals(-status).name}{hint}"


def _serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    parent = Connection(descriptor)
    lock = Lock()

    def send(message: object) -> None:
        with lock:
            parent.send(message)

    _TO_PARENT.append(send)
    log.addHandler(QueueHandler(SimpleNamespace(put_nowait=send)))
    log.setLevel(logging.DEBUG)
    log.propagate = False
    function, arguments = parent.recv()
    watcher = Thread(target=_exit_with_parent, args=[parent], daemon=True)
    watcher.start()
    outcome = _outcome(lambda: _imported(function)(*arguments))
    sys.stdout.flush()
    send(outcome)
    watcher.join()  # an orderly exit would wait for a test that may never end


def _imported(function: str) -> Callable[..., object]:
    """Imports the function, then freezes the heap, since scanning torch's objects stalls a run."""
    gc.disable()
    found = pkgutil.resolve_name(function)
    gc.freeze()
    gc.enable()
    return found


def _outcome(call: Callable[[], object]) -> object:
    try:
        return call()
    except BaseException as error:
        log.debug(traceback.format_exc())
        return explained(error)


def _exit_with_parent(parent: Connection) -> None:
    parent.poll(None)  # wakes when the parent's end closes
    os.killpg(0, signal.SIGKILL)
