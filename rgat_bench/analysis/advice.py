"""Writes the commands that run IGBH-full well on a machine, and says what to change first."""

import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal

from rgat_bench.datasets.generated.recipe import Footprint
from rgat_bench.engine.affinities import for_each_node
from rgat_bench.host import numa
from rgat_bench.host.machine import Machine
from rgat_bench.records.results import COMMAND, Check

CHANGE_FIRST = "change first"
_FULL = Footprint()
_STORE = "igbh"
_USABLE_SHARE = 0.9  # the programs and their batches need the rest of the memory
_LARGE_GPU_BYTES = 70e9  # beside its rows, it has room for the buffers of a large batch
_LARGE_BATCH, _BATCH_FROM_DISK = 8192, 256
_PREPARING_SHARE, _MAX_PREPARING_GB = 0.05, 32


class Folders(NamedTuple):
    dataset: Path
    checkpoint: Path | None
    prepared: Path | None
    cache: Path


class Advice:
    def __init__(
        self, machine: Machine, fast_dtypes: Sequence[str], on_gpus: bool, folders: Folders
    ) -> None:
        """`fast_dtypes` are the number formats that the CPU has instructions for."""
        self._machine = machine
        self._folders = folders
        self._gpus = machine.gpus if on_gpus else []
        self._on_gpus = on_gpus
        self._workers = len(self._gpus) if on_gpus else len(for_each_node(machine))
        fastest = next(name for name in ("int8", "bf16", "fp32") if name in fast_dtypes)
        self._products = "fp16" if on_gpus else fastest
        choices = [] if on_gpus or fastest == "int8" else [fastest, "bf16"]
        self._rows = next(filter(self._fits, choices), "int8")
        self._has_download = (folders.dataset / "full" / "processed").is_dir()

    def checks(self) -> list[Check]:
        changes = [*self._memory(), *self._disk(), *self._shared_memory(), *self._system()]
        return [
            *(Check(CHANGE_FIRST, None, change) for change in changes),
            *(Check(COMMAND, None, shlex.join(map(str, words))) for words in self._commands()),
        ]

    def _fits(self, rows: str) -> bool:
        return _FULL.memory_bytes(rows) <= _USABLE_SHARE * self._machine.memory_bytes

    @property
    def _publishes(self) -> bool:
        """A shared store stays in memory, in huge pages, through all of a submission's runs."""
        return not self._on_gpus and self._fits(self._rows) and bool(self._machine.shared_memory)

    @property
    def _prepared(self) -> Path | None:
        """Is beside the dataset, if the cache's disk is another one and has no room."""
        folders = self._folders
        is_apart = _disk_of(folders.cache) != _disk_of(folders.dataset)
        is_full = free_disk(folders.cache) < _FULL.store_bytes(self._rows)
        return folders.prepared or (folders.dataset / "prepared" if is_apart and is_full else None)

    def _commands(self) -> Iterator[list]:
        folders = self._folders
        if not self._has_download:
            yield ["rgat-bench", "download", "full", "--output", folders.dataset]
        checkpoint = folders.checkpoint or folders.dataset / "RGAT.pt"
        if not checkpoint.exists():
            yield ["rgat-bench", "download", "checkpoint", "--output", checkpoint.parent]
        data = ["--dataset", "igbh-dgl", "--dataset-path", folders.dataset]
        data += ["--prepared", self._prepared] if self._prepared else []
        data += ["--feature-dtype", self._rows]
        limit = min(_MAX_PREPARING_GB, int(_PREPARING_SHARE * self._machine.memory_bytes / 1e9))
        yield ["rgat-bench", "prepare", *data, "--memory-limit", max(2, limit)]
        if self._publishes:
            yield ["rgat-bench", "store", "publish", _STORE, *data]
            data = ["--store", _STORE]
        flags = [*data, "--model-path", checkpoint, *self._engine_flags()]
        yield ["rgat-bench", *flags]
        yield ["rgat-bench", "submit", *flags, "--submitter", "YOUR_ORGANISATION"]

    def _engine_flags(self) -> list:
        flags: list = ["--device", "cuda" if self._on_gpus else "cpu", "--dtype", self._products]
        if self._workers > 1:
            flags += ["--workers", "auto", *["--shard-features"] * self._on_gpus]
        if self._gpus and min(gpu.memory_bytes for gpu in self._gpus) >= _LARGE_GPU_BYTES:
            flags += ["--max-batchsize", _LARGE_BATCH]
        elif not self._fits(self._rows):
            flags += ["--max-batchsize", _BATCH_FROM_DISK]
        return flags

    def _memory(self) -> Iterator[str]:
        if not self._fits(self._rows) and self._bytes_on_the_host():
            needed = _FULL.memory_bytes(self._rows) / _USABLE_SHARE
            yield (
                f"get {needed / 1e9:,.0f} GB of memory; with {decimal(self._machine.memory_bytes)},"
                " every batch waits for rows from the disk"
            )

    def _disk(self) -> Iterator[str]:
        store = self._prepared or self._folders.cache
        download = 0 if self._has_download else _FULL.download_bytes
        needs = {self._folders.dataset: download}
        place = (
            self._folders.dataset if _disk_of(store) == _disk_of(self._folders.dataset) else store
        )
        needs[place] = needs.get(place, 0) + _FULL.store_bytes(self._rows)
        for folder, needed in needs.items():
            if needed > (free := free_disk(folder)):
                yield f"put {folder} on a disk with {decimal(needed)} free; it has {decimal(free)}"

    def _shared_memory(self) -> Iterator[str]:
        shm = self._machine.shared_memory
        is_sharded = self._on_gpus and self._workers > 1
        if not (shm and (self._publishes or is_sharded)):
            return
        needed = self._bytes_on_the_host() / _USABLE_SHARE
        options = []
        if shm.size_bytes < needed:
            options.append(f"size={needed / 2**30:.0f}G")
        if self._publishes and shm.huge_pages not in ("always", "within_size"):
            options.append("huge=within_size")
        if options:
            yield (
                f"/dev/shm has {decimal(shm.size_bytes)} and huge={shm.huge_pages}; run "
                f"`sudo mount -o remount,{','.join(options)} /dev/shm` on the host, and give a "
                "container that one with `--ipc host`"
            )

    def _system(self) -> Iterator[str]:
        if self._machine.huge_pages == "never":
            setting = "/sys/kernel/mm/transparent_hugepage/enabled"
            yield f"huge pages are off; run `echo madvise | sudo tee {setting}`"
        if len(self._machine.interleaved_nodes) > 1 and numa.obstacle() == numa.FORBIDDEN:
            yield f"{numa.FORBIDDEN}, so the features may fill one NUMA node; {numa.REMEDY}"

    def _bytes_on_the_host(self) -> int:
        """Half of a GPU's memory is left for its buffers and the rows that every GPU has."""
        on_gpus = sum(gpu.memory_bytes for gpu in self._gpus) // 2
        return max(0, _FULL.memory_bytes(self._rows) - on_gpus)


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def free_disk(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def _disk_of(path: Path) -> int:
    return nearest_existing(path).stat().st_dev
