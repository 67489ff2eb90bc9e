"""Finds backends by name, by entry point or as `module:factory`, importing only the one wanted."""

import pkgutil
from collections.abc import Callable
from importlib.metadata import entry_points

from rgat_bench.backends.base import Backend, Choices, Workload
from rgat_bench.errors import InputError

Factory = Callable[[Workload], Backend]

_BUILT_IN = {
    "fused": "rgat_bench.backends.fused.backend:create",
    "pyg": "rgat_bench.backends.pyg:PygBackend",
    "dgl": "rgat_bench.backends.dgl:DglBackend",
    "static": "rgat_bench.backends.fixed.static:StaticBackend",
    "poptorch": "rgat_bench.backends.fixed.ipu:PopTorchBackend",
    "null": "rgat_bench.backends.null:NullBackend",
}


def known_backends() -> dict[str, str]:
    return {e.name: e.value for e in entry_points(group="rgat_bench.backends")} | _BUILT_IN


def find_backend(name: str) -> Factory:
    known = known_backends()
    if name not in known and ":" not in name:
        raise InputError(
            f"there is no backend {name!r}; give --backend {', '.join(known)} or module:factory"
        )
    try:
        return pkgutil.resolve_name(known.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot load backend {name!r}: {error}") from error


def check_choices(name: str, choices: Choices) -> None:
    """A built-in backend's module refuses what it cannot do. Others do so when they are made."""
    if name in _BUILT_IN:
        module = _BUILT_IN[name].partition(":")[0]
        pkgutil.resolve_name(f"{module}:check")(choices)
