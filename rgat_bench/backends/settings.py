"""The options that choose a backend, and the backend's own options."""

from typing import Any, Literal

from pydantic import ConfigDict, model_validator

from rgat_bench.backends.fixed.options import PopTorchOptions, StaticOptions
from rgat_bench.backends.fused.options import FusedOptions
from rgat_bench.backends.registry import BUILT_IN
from rgat_bench.errors import InputError
from rgat_bench.graph.formats import Dtype
from rgat_bench.parcels import NameOrObject
from rgat_bench.settings import Settings, flag, option


class BackendSettings(Settings):
    """Any other option is kept for the named backend, which declares what it takes."""

    model_config = ConfigDict(extra="allow")
    heading = "backend"

    backend: NameOrObject | None = option(
        None,
        f"{', '.join(BUILT_IN)}, a plug-in, or module:factory; in Python, also a class "
        "(default: fused if it can run the model, or else pyg)",
    )
    sampler: Literal["builtin", "dgl", "graphbolt", "pyg", "gpu"] = option(
        "builtin", "our sampler, that of the backend's own framework, or for pyg ours on the GPU"
    )
    dtype: Dtype = option("fp32", "the number format of the matrix products")
    # Programs may pass these backends' options, unset, with any backend.
    fused_options: FusedOptions
    static_options: StaticOptions
    poptorch_options: PopTorchOptions

    def backend_options(self) -> dict[str, Any]:
        """Returns the options that were given for one backend alone."""
        groups = self.fused_options, self.static_options, self.poptorch_options
        given = {name: value for group in groups for name, value in group.flat().items() if value}
        return given | (self.model_extra or {})

    @model_validator(mode="after")
    def _check_unknown_options(self) -> "BackendSettings":
        if self.model_extra and not self.backend:
            raise InputError(f"there is no option {flag(min(self.model_extra))}")
        return self
