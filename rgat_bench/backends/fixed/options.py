"""The options of `static` and `poptorch`. Checking them needs no data and no SDK."""

from pathlib import Path
from typing import Any, Literal

from rgat_bench.errors import InputError
from rgat_bench.settings import Settings, SmallCount, option

PACK_SEEDS = 32
_MAX_REPLICAS = 64  # in one process


class _PackOptions(Settings):
    heading = "static and poptorch"

    pack_seeds: SmallCount | None = option(
        None, f"about how many seeds the fixed shape holds (default: {PACK_SEEDS})"
    )


class StaticOptions(_PackOptions):
    compile: Literal["on", "off"] | None = option(None, "static: torch.compile (default: on cuda)")


class PopTorchOptions(_PackOptions):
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
