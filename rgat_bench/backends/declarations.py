"""Reads what a backend declares, and checks a run's request against that."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rgat_bench.backends.capabilities import BackendConfig, Capabilities
from rgat_bench.backends.registry import BUILT_IN, Factory, find_backend
from rgat_bench.errors import InputError
from rgat_bench.options.pickling import PickledOption
from rgat_bench.options.settings import flag, validated

_PARSERS_OWN = ("help", "version")


@dataclass(frozen=True)
class Declaration:
    name: str
    factory: Factory
    capabilities: tuple[Capabilities, ...]
    """Is empty for a plug-in that declares nothing, whose factory must refuse settings itself."""

    @classmethod
    def of(cls, given: str | PickledOption) -> "Declaration":
        name = str(given)
        factory = find_backend(given)
        stated = getattr(factory, "capabilities", ())
        listed = stated if isinstance(stated, tuple | list) else [stated]
        capabilities = tuple(each for each in listed if isinstance(each, Capabilities))
        if len({each.options for each in capabilities}) > 1:
            raise InputError(f"{name} must declare the same options for every device")
        declared = cls(name, factory, capabilities)
        for option, field in declared.option_fields.items():
            if option in _PARSERS_OWN or field.alias:
                raise InputError(f"{name}'s option {option} needs another name, and no alias")
        return declared

    @property
    def devices(self) -> list[str]:
        return [device for each in self.capabilities for device in each.devices]

    @property
    def options(self) -> type[BaseModel] | None:
        return next((each.options for each in self.capabilities if each.options), None)

    @property
    def option_fields(self) -> dict[str, FieldInfo]:
        return dict(self.options.model_fields) if self.options else {}

    def on(self, device: str) -> Capabilities | None:
        return next((each for each in self.capabilities if device in each.devices), None)

    def option_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Validates the backend's own options, and fills in their defaults."""
        known = self.option_fields
        if unknown := sorted(given.keys() - known.keys()):
            listed = f"; it takes {', '.join(map(flag, known))}" if known else ""
            raise InputError(f"the backend {self.name} has no option {flag(unknown[0])}{listed}")
        return dict(validated(self.options, given)) if self.options else {}

    def check(self, config: BackendConfig, on_this_machine: bool = True) -> None:
        if self.capabilities:
            config.require(self.name, device=self.devices)
        if supported := self.on(config.device):
            config.require(
                self.name, dtype=supported.dtypes, feature_dtype=supported.feature_dtypes
            )
            if on_this_machine:
                supported.check(config)


@cache
def built_in_options() -> dict[str, dict[str, FieldInfo]]:
    """Returns the options of each of our own backends that can be imported here."""
    found = {}
    for name in BUILT_IN:
        with suppress(InputError):
            found[name] = Declaration.of(name).option_fields
    return found
