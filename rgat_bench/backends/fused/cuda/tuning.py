"""Times the ways to do a piece of work on the GPU, for `--autotune`, and keeps the fastest.

Choices are kept on disk because they change the order of sums, and runs should agree.
"""

import hashlib
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
import triton
from triton.testing import do_bench, do_bench_cudagraph

from rgat_bench import __version__
from rgat_bench.devices import is_gpu
from rgat_bench.files.cache import locked_cache
from rgat_bench.files.disk import write_atomically

_WARM_UP_MILLISECONDS, _TIMED_MILLISECONDS = 5, 20


@cache
def autotuned(kernel: triton.JITFunction, tilings: tuple[triton.Config, ...]) -> Any:
    """Its first launch at each size runs many times over, so that launch's output is wrong."""
    sizes = [name for name in kernel.arg_names if name.isupper() or name == "max_count"]
    key = [name for name in sizes if name not in tilings[0].kwargs]
    return triton.autotune(list(tilings), key, do_bench=_launch_times, cache_results=True)(kernel)


def fastest(device: str, work: str, ways: Mapping[str, Callable[[], None]]) -> str:
    """Names the fastest of the ways. `work` must say all that their speed depends on."""
    card = torch.cuda.get_device_name() if is_gpu(device) else device
    name = hashlib.sha256(f"{card} {__version__} {triton.__version__} {work}".encode()).hexdigest()
    with locked_cache("gpu-tuning") as folder:
        if not (folder / name).exists():
            write_atomically(folder / name, min(ways, key=lambda way: _replay_time(ways[way])))
        return (folder / name).read_text()


def _launch_times(launch: Callable[[], None], quantiles: tuple[float, ...]) -> list[float]:
    return do_bench(launch, _WARM_UP_MILLISECONDS, _TIMED_MILLISECONDS, quantiles=quantiles)


def _replay_time(work: Callable[[], None]) -> float:
    """Times a CUDA graph of the work, as a batch runs it, so that launching costs nothing."""
    torch.cuda.synchronize()  # the timing has a stream of its own
    return do_bench_cudagraph(work, _TIMED_MILLISECONDS)
