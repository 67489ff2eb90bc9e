"""Computes nothing, so that a run measures LoadGen and the harness alone."""

import numpy as np

from rgat_bench.backends.base import Backend, Workload
from rgat_bench.backends.capabilities import Capabilities


class NullBackend(Backend):
    capabilities = Capabilities(takes_times=True)

    def __init__(self, workload: Workload) -> None:
        pass

    def predict(self, seeds: np.ndarray) -> np.ndarray:
        return np.zeros(len(seeds), np.int64)
