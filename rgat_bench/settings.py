"""The base of every job's settings. A field is both a keyword of the API and a flag."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from rgat_bench.errors import InputError, reading

OFFICIAL_FANOUTS = (15, 10, 5)
USUAL_BATCH = 1024
_LARGEST_CONFIG = 10**6
_Self = TypeVar("_Self", bound="Settings")
_Item = TypeVar("_Item")


def _split(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


def _one_or_more(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


Listed = Annotated[tuple[_Item, ...], BeforeValidator(_split), Field(min_length=1)]
"""A sequence, or its items joined by commas."""
Paths = Annotated[tuple[Path, ...], BeforeValidator(_one_or_more), Field(min_length=1)]
Fanouts = Annotated[Listed[Annotated[int, Field(gt=0, le=10**6)]], Field(max_length=8)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        protected_namespaces=(),
        defer_build=True,  # building every job's validator would slow --help
    )
    heading: ClassVar[str]
    """In `--help`, over the flags that the class itself adds."""

    @classmethod
    def of(cls: type[_Self], options: dict[str, Any]) -> _Self:
        try:
            return cls(**options)
        except ValidationError as error:
            first = error.errors()[0]
            field = cls.model_fields.get(name := str(first["loc"][0]))
            name = name.upper() if field and field.json_schema_extra else flag(name)
            if first["type"] == "missing":
                raise InputError(f"{name} is required") from None
            raise InputError(f"{name} {first['input']}: {first['msg']}") from None

    def given(self, kind: type["Settings"]) -> dict[str, Any]:
        """The options that the user set, among those that `kind` takes."""
        return self.model_dump(include=self.model_fields_set & kind.model_fields.keys())

    def refuse(self, names: Iterable[str], what: str) -> None:
        """No option may be silently without effect."""
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise InputError(f"{flag(name)} does not apply to {what}")


def option(default: Any, description: str) -> Any:
    return Field(default, description=description)


def operand(default: Any, description: str) -> Any:
    """An option that the command line takes by position."""
    return Field(default, description=description, json_schema_extra={"operand": True})


def flag(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def as_typed(value: object) -> str:
    """A flag's value."""
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def read_config(file: Path) -> str:
    """The text of a file that a person wrote."""
    with reading(file, "saved as UTF-8"), file.open(encoding="utf-8-sig") as stream:
        text = stream.read(_LARGEST_CONFIG + 1)
    if len(text) > _LARGEST_CONFIG:
        raise InputError(f"{file} is larger than 1 MB, the limit for a file of settings")
    return text


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
