"""Starts an engine's backend and checks it. If the GPU's kernels fail, `pyg` takes over."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from subprocess import CalledProcessError

import torch

from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.engine.checking.opening import check_answers
from rgat_bench.engine.choice import REMEDY, may_fall_back
from rgat_bench.engine.local_backend import LocalBackend
from rgat_bench.engine.resolve import Choices
from rgat_bench.engine.workers.cluster import ray_pool
from rgat_bench.engine.workers.local import local_pool
from rgat_bench.engine.workers.pool import WorkerPool
from rgat_bench.errors import InputError, KernelError, RunError
from rgat_bench.graph.versions import GraphStore
from rgat_bench.host.devices import is_gpu
from rgat_bench.host.isolation import RestartError, can_restart, on_crash

log = logging.getLogger(__name__)

Started = LocalBackend | WorkerPool


def start_backend(
    choices: Choices, stopwatch: Stopwatch, store: GraphStore | None, is_checked: bool
) -> tuple[Choices, Started]:
    """Also returns the choices that hold. Without a store, it starts workers with their own."""
    try:
        return choices, _started(choices, stopwatch, store, is_checked)
    except KernelError as error:
        cause = str(error)
    if store and may_fall_back(choices.given) and _has_faulted(choices):
        if can_restart():
            raise RestartError(cause)
        raise KernelError(
            f"{cause}, and CUDA cannot go on after a fault; in a new process, give --backend pyg"
        )
    choices = choices.fallen_back(cause)
    gc.collect()  # the first backend's memory on the GPU is free only once its cycles are
    return choices, _started(choices, stopwatch, store, is_checked)


def _started(
    choices: Choices, stopwatch: Stopwatch, store: GraphStore | None, is_checked: bool
) -> Started:
    with _blaming_the_kernels(choices):
        if store:
            backend: Started = LocalBackend(choices, store, stopwatch)
        else:
            log.info("Starting the workers.")
            start_pool = ray_pool if choices.given.scale.ray_address else local_pool
            backend = start_pool(choices, stopwatch)
        try:
            if is_checked:
                backend.call(check_answers)
        except BaseException:
            with suppress(Exception):
                backend.close()
            raise
    return backend


@contextmanager
def _blaming_the_kernels(choices: Choices) -> Iterator[None]:
    """Kernels that are compiled for the card at hand may fail in any way, or end the process."""
    if not choices.compiles_for_the_device:
        yield
        return
    opening = f"{choices.backend_name} on {choices.config.device} failed as it started: "
    kind, remedy = (RestartError, "") if may_fall_back(choices.given) else (KernelError, REMEDY)
    with on_crash(kind, opening, remedy):
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            raise KernelError(opening + _described(error)) from error


def _described(error: Exception) -> str:
    if isinstance(error, CalledProcessError):
        return "Triton could not build its launcher, which needs a C compiler and Python.h"
    # For a kernel that another called, Triton quotes only the call, and chains the real error.
    while str(error).strip().endswith("^") and isinstance(error.__cause__, Exception):
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1] if lines[0].startswith("at ") else lines[0]  # Triton first quotes the source
    return line if isinstance(error, RunError) else f"{type(error).__name__}: {line}"


def _has_faulted(choices: Choices) -> bool:
    """After a fault, such as a read out of bounds, every call of CUDA in the process fails."""
    try:
        if is_gpu(choices.device):
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
