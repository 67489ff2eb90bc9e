"""Keeps torch from computing fp32 products in TF32 or bf16, as NVIDIA's containers ask it to."""

import os
from threading import Lock
from typing import Any

import torch

_Switch = tuple[Any, str, object]
"""An object of `torch.backends`, one of its attributes, and a value for that."""


def _exact_settings() -> list[_Switch]:
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):  # before torch 2.9
        return [(backends.cuda.matmul, "allow_tf32", False), (backends.cudnn, "allow_tf32", False)]
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    owners = backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
    return [(owner, "fp32_precision", "ieee") for owner in owners]


class _TrueFp32:
    """torch's settings belong to the whole process, so the last block to end restores them."""

    def __init__(self) -> None:
        self._settings, self._blocks = _exact_settings(), 0
        self._earlier: list[_Switch] = []
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def __enter__(self) -> None:
        with self._lock:
            self._blocks += 1
            if self._blocks == 1:
                self._earlier = []
                for owner, name, exact in self._settings:
                    if (value := getattr(owner, name)) not in (exact, "none"):
                        self._earlier.append((owner, name, value))
                        setattr(owner, name, exact)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._blocks -= 1
            for owner, name, value in () if self._blocks else self._earlier:
                setattr(owner, name, value)

    def _renew_lock(self) -> None:
        self._lock = Lock()


TRUE_FP32 = _TrueFp32()
