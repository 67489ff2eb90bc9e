"""Describes what a backend can do, and what a run asks of it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from rgat_bench.errors import InputError
from rgat_bench.host.devices import CPU
from rgat_bench.models.base import Model
from rgat_bench.network.description import BASIC_OPERATIONS, Network
from rgat_bench.options.settings import DEFAULT_BATCH_SIZE, flag


@dataclass(frozen=True, kw_only=True)
class BackendConfig:
    """Holds what a run asks of a backend. It is known before any data is read."""

    device: str = CPU
    dtype: str = "fp32"
    feature_dtype: str | None = None
    """None leaves the format of the stored rows to the backend."""
    max_batchsize: int = DEFAULT_BATCH_SIZE
    threads: int = 1
    gpu_memory: int | None = None
    """Limits the GPU memory, in bytes. None allows all that is free."""
    options: dict[str, Any] = field(default_factory=dict)
    """The value of each of the backend's own options."""

    def require(self, backend: str, **supported: Collection[str | None]) -> None:
        """Refuses a setting that the backend cannot honour: `require("mine", dtype=["fp32"])`."""
        for setting, values in supported.items():
            if (value := getattr(self, setting)) is not None and value not in values:
                choice = f"; choose from {', '.join(map(str, values))}" if values else ""
                asked = f"{flag(setting)} {value}"
                raise InputError(f"{backend} on {self.device} cannot do {asked}{choice}")


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """A backend's `capabilities` attribute is one of these, or a tuple with one for each device."""

    devices: Collection[str] = (CPU,)
    dtypes: Collection[str] = ("fp32",)
    feature_dtypes: Collection[str] = ()
    """Lists the supported values of `--feature-dtype`. The flag may always be left out."""
    options: type[BaseModel] | None = None
    """A pydantic model, each of whose fields becomes a flag and a keyword of `run`."""
    operations: Collection[str] = BASIC_OPERATIONS
    """The backend is given a model's description only if it has no other operations."""
    needs_network: bool = False
    """Refuses any other model before data is read. False suits a backend that calls the model."""
    runs_network: Callable[[Network], bool] = lambda network: True
    """Says whether the backend can run a model with such layers."""
    module_obstacle: Callable[[Model, tuple[int, ...]], str | None] = lambda model, fanouts: None
    """Says why the backend cannot run a user's own module with these fan-outs, or returns None."""
    check: Callable[[BackendConfig], None] = lambda request: None
    """Raises InputError for anything else that this machine cannot do."""
    shards_features: bool = False
    """Is true for a `SubgraphBackend` that reads feature rows in place, without a copy."""
    takes_times: bool = False
    """Is true for a backend whose `answer_batch` honours `Batch.times`."""
    is_default_for: Callable[[Network], bool] = lambda network: True
    """A run that names no backend takes this one only for such networks."""
    is_checked_when_opened: bool = False
    """Says whether the engine compares full batches with the reference model before it serves."""

    def obstacle(self, model: Model, fanouts: tuple[int, ...] | None) -> str | None:
        """Says why the backend cannot run the model. Only a user's module comes with `fanouts`."""
        model = model.for_backend(self.operations)
        if self.needs_network and (obstacle := model.obstacle_for(self.operations)):
            return obstacle
        if fanouts and (obstacle := self.module_obstacle(model, fanouts)):
            return obstacle
        if model.has_network and not self.runs_network(model.frozen_network()):
            return "its layers do not have a form that the backend takes"
        return None
