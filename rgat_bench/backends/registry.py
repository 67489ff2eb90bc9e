"""Lists the backends and the options that choose one. Only the one wanted is imported."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, Literal

from pydantic import ConfigDict

from rgat_bench.errors import InputError
from rgat_bench.graph.formats import Dtype
from rgat_bench.options.imports import load_callable
from rgat_bench.options.pickling import NameOrObject, PickledOption
from rgat_bench.options.settings import Settings, option

if TYPE_CHECKING:
    from rgat_bench.backends.base import Backend, Workload

Factory = Callable[["Workload"], "Backend"]

BUILT_IN = {
    "fused": "rgat_bench.backends.fused.backend:create",
    "pyg": "rgat_bench.backends.pyg.backend:create",
    "dgl": "rgat_bench.backends.dgl:DglBackend",
    "static": "rgat_bench.backends.fixed.static:StaticBackend",
    "poptorch": "rgat_bench.backends.fixed.ipu:PopTorchBackend",
    "http": "rgat_bench.backends.http:HttpBackend",
    "null": "rgat_bench.backends.null:NullBackend",
}
DEFAULT_BACKENDS = ("fused", "pyg")
"""A run that names no backend takes the first of these that can run its model on its device."""
REFERENCE_BACKEND = "dgl"
"""`--profile` selects this backend, as it does in MLCommons' reference."""
NULL_BACKEND = "null"
"""This backend computes nothing, and so needs no weights."""
HTTP_BACKEND = "http"
"""This backend asks an endpoint, and so needs no model."""
SAMPLER_BACKENDS = {"dgl": "dgl", "graphbolt": "dgl", "pyg": "pyg", "gpu": "pyg"}
"""Each of these samplers works only with one backend."""


def known_backends() -> dict[str, str]:
    return {e.name: e.value for e in entry_points(group="rgat_bench.backends")} | BUILT_IN


def find_backend(name: str | PickledOption) -> Factory:
    if isinstance(name, PickledOption):
        if not callable(name.content):
            raise InputError(f"--backend must be a name, a class or a function, not a {name}")
        return name.content
    known = BUILT_IN if name in BUILT_IN else known_backends()  # finding plug-ins takes 5 ms
    if name not in known and ":" not in name:
        raise InputError(
            f"there is no backend {name!r}; give --backend {', '.join(known)} or module:factory"
        )
    return load_callable(known.get(name, name), f"backend {name!r}")


class BackendSettings(Settings):
    """Any other option is kept for the backend, which declares what it takes."""

    model_config = ConfigDict(extra="allow")
    heading = "backend"

    backend: NameOrObject | None = option(
        None,
        f"{', '.join(BUILT_IN)}, a plug-in, or module:factory; in Python, also a class "
        "(default: fused if it can run the model, or else pyg). With --help, lists its own flags",
    )
    sampler: Literal["builtin", "dgl", "graphbolt", "pyg", "gpu"] = option(
        "builtin", "our sampler, that of the backend's own framework, or for pyg ours on the GPU"
    )
    dtype: Dtype = option("fp32", "the number format of the matrix products")

    @property
    def replayed(self) -> Any:
        """Returns the file of requests that an endpoint gets in place of a graph's samples."""
        return self.backend_options().get("requests") if self.backend == HTTP_BACKEND else None

    def backend_options(self) -> dict[str, Any]:
        """Returns the options that were given for one backend alone."""
        return self.model_extra or {}
