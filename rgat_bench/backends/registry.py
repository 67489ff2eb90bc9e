"""Finds backends by name, by entry point or as `module:factory`, importing only the one wanted."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from rgat_bench.errors import InputError
from rgat_bench.imports import load_callable
from rgat_bench.parcels import Parcel

if TYPE_CHECKING:
    from rgat_bench.backends.base import Backend, Workload

Factory = Callable[["Workload"], "Backend"]

BUILT_IN = {
    "fused": "rgat_bench.backends.fused.backend:create",
    "pyg": "rgat_bench.backends.pyg.backend:PygBackend",
    "dgl": "rgat_bench.backends.dgl:DglBackend",
    "static": "rgat_bench.backends.fixed.static:StaticBackend",
    "poptorch": "rgat_bench.backends.fixed.ipu:PopTorchBackend",
    "null": "rgat_bench.backends.null:NullBackend",
}
DEFAULT_BACKENDS = ("fused", "pyg")
"""A run that names no backend takes the first of these that can run its model on its device."""
REFERENCE_BACKEND = "dgl"
"""`--profile` selects this backend, as it does in MLCommons' reference."""
NULL_BACKEND = "null"
"""This backend computes nothing, and so needs no weights."""
SAMPLER_BACKENDS = {"dgl": "dgl", "graphbolt": "dgl", "pyg": "pyg", "gpu": "pyg"}
"""Each of these samplers works only with one backend."""


def known_backends() -> dict[str, str]:
    return {e.name: e.value for e in entry_points(group="rgat_bench.backends")} | BUILT_IN


def find_backend(name: str | Parcel) -> Factory:
    if isinstance(name, Parcel):
        if not callable(name.content):
            raise InputError(f"--backend must be a name, a class or a function, not a {name}")
        return name.content
    known = known_backends()
    if name not in known and ":" not in name:
        raise InputError(
            f"there is no backend {name!r}; give --backend {', '.join(known)} or module:factory"
        )
    return load_callable(known.get(name, name), f"backend {name!r}")
