"""Keeps torch from computing fp32 products in TF32 or bf16, as NVIDIA's containers ask it to."""

import os
from collections import Counter
from threading import Lock, get_ident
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
        self._settings = _exact_settings()
        self._blocks = Counter[int]()
        """Counts the blocks that each thread is in."""
        self._earlier: list[_Switch] = []
        self._lock = Lock()
        os.register_at_fork(after_in_child=self._end_other_threads_blocks)

    def __enter__(self) -> None:
        with self._lock:
            if not self._blocks:
                for owner, name, exact in self._settings:
                    if (value := getattr(owner, name)) not in (exact, "none"):
                        self._earlier.append((owner, name, value))
                        setattr(owner, name, exact)
            self._blocks[get_ident()] += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._blocks -= Counter([get_ident()])
            self._restore_if_unused()

    def _end_other_threads_blocks(self) -> None:
        self._lock = Lock()
        self._blocks = +Counter({get_ident(): self._blocks[get_ident()]})
        self._restore_if_unused()

    def _restore_if_unused(self) -> None:
        while self._earlier and not self._blocks:
            setattr(*self._earlier.pop())


TRUE_FP32 = _TrueFp32()
