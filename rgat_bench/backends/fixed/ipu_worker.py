"""The device side of `poptorch`: a script for the Poplar SDK's Python 3.8 and torch 2.0.

Its arguments are two open files: a connection, and the memory that holds the inputs and logits. It
receives the job, and then an empty message for each call. It answers each with `kind:text`.
"""

from __future__ import annotations

import io
import math
import mmap
import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def map_buffers(descriptor: int, buffers: list[Any]) -> list[Tensor]:
    """Maps a tensor for each (shape, dtype), one after another in the file."""
    import torch

    starts = [0]
    for shape, dtype in buffers:
        size = math.prod(shape) * torch.empty(0, dtype=dtype).element_size()
        starts.append(starts[-1] + size + -size % 64)
    os.ftruncate(descriptor, starts[-1])
    memory = mmap.mmap(descriptor, starts[-1])
    return [
        torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=start).view(shape)
        for (shape, dtype), start in zip(buffers, starts)
    ]


def serve(host: Connection, memory: int) -> str | None:
    """Answers the host until it disconnects. Returns an error reply if the job cannot start."""
    try:
        import poptorch
        import torch
        from padded_rgat import PaddedRGAT
    except ImportError as error:
        return f"no-sdk:{sys.executable} cannot import PopTorch ({error})"
    job = torch.load(io.BytesIO(host.recv_bytes()))
    if not (job["simulator"] or poptorch.ipuHardwareIsAvailable(job["replicas"])):
        return f"refused:{job['replicas']} IPUs are not available; --ipu-simulator needs none"
    *inputs, logits = map_buffers(memory, job["buffers"])
    options = poptorch.Options()
    options.deviceIterations(job["iterations"])
    options.replicationFactor(job["replicas"])
    options.useIpuModel(job["simulator"])
    if job["cache"]:
        options.enableExecutableCaching(job["cache"])
    if logits.dtype == torch.half:
        options.Precision.setPartialsType(torch.half)
    model = poptorch.inferenceModel(PaddedRGAT(job["plan"]).to(logits.dtype).eval(), options)
    model.compile(*inputs)
    with suppress(EOFError):
        while True:
            host.send_bytes(f"ok:{poptorch.__version__}".encode())
            host.recv_bytes()
            logits.copy_(model(*inputs))
    model.destroy()
    return None


if __name__ == "__main__":
    connection = Connection(int(sys.argv[1]))
    try:
        error_reply = serve(connection, int(sys.argv[2]))
    except Exception as failure:
        error_reply = f"failed:{type(failure).__name__}: {failure}"
    if error_reply:
        connection.send_bytes(error_reply.encode())
