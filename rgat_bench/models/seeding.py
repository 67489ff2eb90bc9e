"""Draws random weights from a seed, and leaves torch's generator as it was."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock

import torch

_locks: dict[int, RLock] = {}  # by process, since a fork may find one held


def model_making_lock() -> RLock:
    """Only one thread at a time may make or import a model, since that borrows global state."""
    return _locks.setdefault(os.getpid(), RLock())


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with model_making_lock(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
