"""Lets the workers of one machine agree on values, and read each other's memory in place."""

import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from rgat_bench.backends.base import Workload
from rgat_bench.backends.pinning import pinned_in_place
from rgat_bench.backends.widths import round_up
from rgat_bench.errors import InputError
from rgat_bench.files.disk import require_space
from rgat_bench.graph.stores.shared import shared_memory_folder
from rgat_bench.host.devices import is_gpu
from rgat_bench.host.limits import require_memory

_Value = TypeVar("_Value")
_Name = TypeVar("_Name")
_ALIGNMENT = 256


class Member(NamedTuple):
    """Identifies one of the workers that share out the features."""

    number: int
    worker_count: int
    meeting_file: Path
    hot_share: float
    workers_on_card: int = 1


@dataclass(frozen=True, kw_only=True)
class MemberWorkload(Workload):
    member: Member


class Peers:
    """Every worker must make the same calls in the same order. Each call waits for them all."""

    def __init__(self, member: Member, device: str) -> None:
        self.member = member
        self._device = device
        self._rounds = count()
        self._store: Any = torch.distributed.FileStore(
            str(member.meeting_file), member.worker_count
        )
        self._store.set_timeout(timedelta(days=1))  # if one dies, the driver ends the others

    def gather(self, value: _Value) -> list[_Value]:
        """Returns each worker's value. A tensor on a GPU is shared, not copied."""
        round_number = next(self._rounds)
        own = self.member.number
        numbers = range(self.member.worker_count)
        for other in set(numbers) - {own}:  # torch counts a reference for each pickle
            self._store.set(f"{round_number} {own} {other}", bytes(ForkingPickler.dumps(value)))
        return [value if n == own else self._receive(f"{round_number} {n} {own}") for n in numbers]

    def wait_for_all(self) -> None:
        if is_gpu(self._device):
            torch.cuda.synchronize()
        self.gather(None)

    def on_every_card(self, size: int) -> list[Tensor]:
        """Allocates this many bytes on each worker's card, and returns all the blocks."""
        if not is_gpu(self._device):  # in Triton's interpreter, host memory stands in
            return [self.on_the_host(size, "a shard") for _ in range(self.member.worker_count)]
        try:
            return self.gather(torch.empty(max(1, size), dtype=torch.uint8, device=self._device))
        except RuntimeError as error:
            raise InputError(
                "the GPUs cannot share their memory, as --shard-features needs: "
                + str(error).partition("\n")[0]
            ) from error

    def on_the_host(self, size: int, what: str) -> Tensor:
        """Returns one block of pinned bytes that all the workers share."""
        size = max(1, size)
        folder = shared_memory_folder()
        with TemporaryFile(dir=folder) as file:  # having no name, it ends with the workers
            if self.member.number == 0:
                require_memory(size, what)
                require_space(folder, size, what, "; RGAT_BENCH_SHM names another place")
                os.posix_fallocate(file.fileno(), 0, size)
            path = self.gather(f"/proc/{os.getpid()}/fd/{file.fileno()}")[0]
            block = torch.from_file(path, shared=True, size=size, dtype=torch.uint8)
            self.wait_for_all()
        return pinned_in_place(block, what) if is_gpu(self._device) else block

    def _receive(self, key: str) -> Any:
        return pickle.loads(self._store.get(key))


def block_size(sizes: Mapping[_Name, int]) -> int:
    return sum(round_up(size, _ALIGNMENT) for size in sizes.values())


def divided(block: Tensor, sizes: Mapping[_Name, int]) -> dict[_Name, Tensor]:
    """Cuts a block of `block_size(sizes)` bytes into aligned pieces."""
    pieces = {}
    start = 0
    for name, size in sizes.items():
        pieces[name] = block[start : start + size]
        start += round_up(size, _ALIGNMENT)
    return pieces
