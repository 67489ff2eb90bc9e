"""Computes nothing, so that a run measures LoadGen and the harness alone."""

import numpy as np

from rgat_bench.backends.base import Backend, Choices, Workload


def check(choices: Choices) -> None:
    choices.require("null", device=["cpu"], dtype=["fp32"], feature_dtype=[])


class NullBackend(Backend):
    def __init__(self, workload: Workload) -> None:
        check(workload)

    def predict(self, seeds: np.ndarray) -> np.ndarray:
        return np.zeros(len(seeds), np.int64)
