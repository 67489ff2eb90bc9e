"""Starts a run's process as a fork of one that has done the imports, the bulk of a short run.

Tests of the program as a subprocess, and all workers, still start Python afresh.
"""

import multiprocessing
import os
import sys
import tempfile
from multiprocessing.connection import Connection

from rgat_bench.host.isolation import _serve
from tests import stand_in_card

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "rgat_bench.runtime.measure",
        "rgat_bench.backends.fused.cpu.backend",
        "rgat_bench.backends.pyg.backend",
        "numba.np.arraymath",
        "torch._dynamo",  # watching a user's module imports it
    ]
)


def started(function, *arguments):
    process = _CONTEXT.Process(target=_call, args=[dict(os.environ), function, *arguments])
    process.start()
    return process


def _call(environment, function, *arguments):
    os.environ.update(environment)
    stand_in_card.install_if_asked()
    function(*arguments)


class Popen:
    """As much of `subprocess.Popen` as `Isolated` uses."""

    def __init__(self, command, pass_fds, start_new_session, env):
        (descriptor,), path = pass_fds, command[4:]
        with Connection(os.dup(descriptor)) as connection:
            self._process = _CONTEXT.Process(target=_become, args=[connection, path, env])
            self._process.start()
        self.pid = self._process.pid

    def wait(self):
        self._process.join()
        return self._process.exitcode


def _become(connection, path, environment):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:], tempfile.tempdir = path, None
    from rgat_bench.runtime import systems

    systems._PEAK_SECONDS, systems._PEAK_BYTES = 0.001, 1 << 22  # or they take half of a short run
    stand_in_card.install_if_asked()
    _serve(connection.fileno())
