"""Runs the fixed-shape model on PopTorch, in a worker that uses the Poplar SDK's own Python."""

import io
import os
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rgat_bench.backends.base import Workload
from rgat_bench.backends.capabilities import Capabilities
from rgat_bench.backends.fixed import ipu_worker
from rgat_bench.backends.fixed.budget import Budget
from rgat_bench.backends.fixed.inputs import PaddedInputs, can_fold
from rgat_bench.backends.fixed.packed import PACK_SEEDS, PackedBackend, PackOptions, lay_out
from rgat_bench.errors import InputError, RunError
from rgat_bench.graph.features import DTYPES
from rgat_bench.graph.formats import FEATURE_FORMATS
from rgat_bench.host.devices import IPU
from rgat_bench.options.settings import SmallCount, option

_IPU_BYTES = 900 * 2**20
_MAX_REPLICAS = 64  # in one process
_USABLE_SHARE = 0.7  # the rest is for code and exchange buffers
_NO_SDK = (
    "install Graphcore's Poplar SDK 3.4, source its `enable` script, put its poptorch wheel in a "
    "Python 3.8 environment, and name that environment's python with --ipu-python"
)


class PopTorchOptions(PackOptions):
    ipu_python: str | None = option(None, "the Poplar SDK's python (default: this one)")
    ipu_iterations: SmallCount | None = option(
        None, "packs that an IPU computes in a call (default: 1)"
    )
    ipu_replicas: SmallCount | None = option(None, "the number of IPUs (default: 1)")
    ipu_cache: Path | None = option(None, "a folder for compiled executables")
    ipu_simulator: bool = option(False, "use Poplar's model of an IPU")


def check_ipu_options(options: dict[str, Any]) -> None:
    """Refuses the combinations that PopTorch would refuse or ignore."""
    replicas = options.get("ipu_replicas") or 1
    if options.get("ipu_simulator") and replicas > 1:
        raise InputError("--ipu-simulator models a single IPU, so it cannot take --ipu-replicas")
    if options.get("ipu_simulator") and options.get("ipu_cache"):
        raise InputError("--ipu-simulator caches no executables, so it cannot take --ipu-cache")
    if replicas.bit_count() != 1 or replicas > _MAX_REPLICAS:
        raise InputError(
            f"--ipu-replicas {replicas} is not a power of two up to {_MAX_REPLICAS}, "
            "which is what PopTorch can reserve"
        )


class PopTorchBackend(PackedBackend):
    capabilities = Capabilities(
        devices=[IPU],
        dtypes=["fp32", "fp16"],
        feature_dtypes=FEATURE_FORMATS,
        options=PopTorchOptions,
        needs_network=True,
        runs_network=can_fold,
        check=lambda request: check_ipu_options(request.options),
    )

    def __init__(self, workload: Workload) -> None:
        options = {name: value for name, value in workload.options.items() if value}
        dtype = DTYPES[workload.dtype]
        budget, padded_inputs = _within_memory(workload, dtype)
        iterations, replicas = options.get("ipu_iterations", 1), options.get("ipu_replicas", 1)
        count = iterations * replicas
        memory = os.memfd_create("rgat-bench")
        parts = [*padded_inputs.inputs(dtype), (padded_inputs.output_shape, dtype)]
        buffers = [([count * rows, *rest], kind) for (rows, *rest), kind in parts]
        try:
            *inputs, self._logits = ipu_worker.map_buffers(memory, buffers)
            self._start(options.get("ipu_python", sys.executable), memory)
        finally:
            os.close(memory)
        slots = [list(slot) for slot in zip(*(t.chunk(count) for t in inputs), strict=True)]
        super().__init__(workload, budget, padded_inputs, slots)
        job = {
            "plan": padded_inputs.plan(),
            "buffers": buffers,
            "iterations": iterations,
            "replicas": replicas,
            "cache": str(options.get("ipu_cache", "")),
            "simulator": bool(options.get("ipu_simulator")),
        }
        torch.save(job, message := io.BytesIO())
        self._description = {
            "poptorch": self._ask(message.getvalue()),
            "accelerators": "0" if job["simulator"] else str(replicas),
        }

    def compute(self) -> Tensor:
        self._ask(b"")
        return self._logits

    def describe(self) -> dict[str, str]:
        return super().describe() | self._description

    def close(self) -> None:
        self._connection.close()
        self._worker.wait()

    def _start(self, python: Any, memory: int) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            shared = [theirs.fileno(), memory]
            command = [python, Path(ipu_worker.__file__), *map(str, shared)]
            try:
                self._worker = subprocess.Popen(command, pass_fds=shared)
            except OSError as error:
                raise InputError(f"cannot run --ipu-python {python}: {error.strerror}") from error

    def _ask(self, request: bytes) -> str:
        with suppress(ConnectionError):  # a dead worker's error may still be waiting to be read
            self._connection.send_bytes(request)
        try:
            kind, _, text = self._connection.recv_bytes().decode().partition(":")
        except (EOFError, ConnectionError):
            kind = "failed"
            text = f"it ended with status {self._worker.wait()}"
        if kind == "ok":
            return text
        self.close()
        if kind == "failed":
            raise RunError(f"the IPU worker failed: {text}")
        raise InputError(f"{text}; {_NO_SDK}" if kind == "no-sdk" else text)


def _within_memory(workload: Workload, dtype: torch.dtype) -> tuple[Budget, PaddedInputs]:
    given = workload.options.get("pack_seeds")
    seeds = given or PACK_SEEDS
    room = _USABLE_SHARE * _IPU_BYTES
    refusal = ""
    while seeds:
        budget, padded_inputs = lay_out(workload, seeds)
        if (needed := padded_inputs.device_bytes(dtype)) <= room:
            if given and refusal:
                raise InputError(f"{refusal}; --pack-seeds {seeds} would fit")
            return budget, padded_inputs
        refusal = refusal or (
            f"a pack of {seeds} seeds needs about {needed / 2**20:,.0f} MiB, and an IPU has "
            f"{room / 2**20:.0f} MiB beside its code"
        )
        seeds //= 2
    raise InputError(f"{refusal}; even one seed needs --dtype fp16 or smaller --fanouts")
