"""Draws random weights from a seed, and leaves torch's generator as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rgat_bench.models.locks import MODEL_MAKING


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with MODEL_MAKING, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
