"""Computes nothing, so that a run measures LoadGen and the harness alone."""

import numpy as np

from rgat_bench.backends.base import Backend, Workload


class NullBackend(Backend):
    def __init__(self, workload: Workload) -> None:
        workload.require("null", device=["cpu"], dtype=["fp32"], feature_dtype=[])

    def predict(self, seeds: np.ndarray) -> np.ndarray:
        return np.zeros(len(seeds), np.int64)
