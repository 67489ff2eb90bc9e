"""MLPerf Inference harness for R-GAT. The names exported here are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rgat_bench.backends.base import Backend, Workload
    from rgat_bench.datasets.igbh.reader import IGBH
    from rgat_bench.errors import InputError, RunError
    from rgat_bench.padding.collater import FixedSizeCollater, combine
    from rgat_bench.padding.loader import FixedSizeNeighbourLoader
    from rgat_bench.padding.packing import StreamPackingSampler
    from rgat_bench.padding.size import FixedSize
    from rgat_bench.tools.accuracy import accuracy
    from rgat_bench.tools.bench import bench
    from rgat_bench.tools.check import check
    from rgat_bench.tools.compliance import compliance
    from rgat_bench.tools.doctor import doctor
    from rgat_bench.tools.download import download
    from rgat_bench.tools.generate import generate
    from rgat_bench.tools.prepare import prepare
    from rgat_bench.tools.report import report
    from rgat_bench.tools.run import run
    from rgat_bench.tools.split import split
    from rgat_bench.tools.store import store
    from rgat_bench.tools.submit import submit
    from rgat_bench.tools.train import train
    from rgat_bench.tools.tune import tune

__version__ = "0.1.0"
__all__ = [
    "IGBH",
    "Backend",
    "FixedSize",
    "FixedSizeCollater",
    "FixedSizeNeighbourLoader",
    "InputError",
    "RunError",
    "StreamPackingSampler",
    "Workload",
    "accuracy",
    "bench",
    "check",
    "combine",
    "compliance",
    "doctor",
    "download",
    "generate",
    "prepare",
    "report",
    "run",
    "split",
    "store",
    "submit",
    "train",
    "tune",
]

_MODULES = {
    "IGBH": "datasets.igbh.reader",
    "Backend": "backends.base",
    "Workload": "backends.base",
    "InputError": "errors",
    "RunError": "errors",
    "FixedSize": "padding.size",
    "FixedSizeCollater": "padding.collater",
    "combine": "padding.collater",
    "FixedSizeNeighbourLoader": "padding.loader",
    "StreamPackingSampler": "padding.packing",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `--help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, f'tools.{name}')}"), name)
