"""Refuses the IPU options that PopTorch would refuse or ignore. It needs no data and no SDK."""

from typing import Any

from rgat_bench.errors import InputError

_MOST_REPLICAS = 64  # in one process


def check_ipu_options(options: dict[str, Any]) -> None:
    """Takes the options as `Workload.options` holds them."""
    replicas = options.get("ipu_replicas") or 1
    if options.get("ipu_simulator") and replicas > 1:
        raise InputError("--ipu-simulator models a single IPU, so it cannot take --ipu-replicas")
    if options.get("ipu_simulator") and options.get("ipu_cache"):
        raise InputError("--ipu-simulator caches no executables, so it cannot take --ipu-cache")
    if replicas.bit_count() != 1 or replicas > _MOST_REPLICAS:
        raise InputError(
            f"--ipu-replicas {replicas} is not a power of two up to {_MOST_REPLICAS}, "
            "which is what PopTorch can reserve"
        )
