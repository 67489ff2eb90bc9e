"""Imports LoadGen, or says how to get it."""

from rgat_bench.errors import InputError

try:
    import mlperf_loadgen as lg
except ImportError as error:
    raise InputError(
        f"LoadGen cannot be imported ({error}); run `pip install mlcommons-loadgen`. It has no "
        "wheel for Linux on Arm or for Python 3.14, and there pip needs a C++ compiler to build it"
    ) from error

__all__ = ["lg"]
