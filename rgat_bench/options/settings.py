"""The base class of all settings. Each option is both a keyword of the API and a flag."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import CoreSchema, core_schema

from rgat_bench.errors import InputError, reading

OFFICIAL_FANOUTS = (15, 10, 5)
EVERY_EDGE = -1
"""The fan-out that keeps all of a node's edges, as in PyG and DGL."""
MAX_HOPS = 128
DEFAULT_BATCH_SIZE = 1024
_LARGEST_CONFIG = 10**6
_Self = TypeVar("_Self", bound="Settings")
_Model = TypeVar("_Model", bound=BaseModel)
_Item = TypeVar("_Item")


def _split(value: object) -> object:
    if isinstance(value, int | float):
        return [value]
    return value.split(",") if isinstance(value, str) else value


def _one_or_more(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


def _fanout(count: int) -> int:
    if count <= 0 and count != EVERY_EDGE:
        raise ValueError(f"a fan-out must be greater than 0, or {EVERY_EDGE} for every edge")
    return count


Listed = Annotated[tuple[_Item, ...], BeforeValidator(_split), Field(min_length=1)]
"""A sequence, or its items joined by commas."""
Paths = Annotated[tuple[Path, ...], BeforeValidator(_one_or_more), Field(min_length=1)]
Fanouts = Annotated[
    Listed[Annotated[int, Field(le=10**6), AfterValidator(_fanout)]], Field(max_length=MAX_HOPS)
]
Metric = Literal["accuracy", "roc-auc", "average-precision", "f1", "mae"]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
BatchSize = Annotated[int, Field(gt=0, le=2**20)]
SmallCount = Annotated[int, Field(gt=0, le=1024)]


@dataclass(frozen=True)
class OneOf:
    """Restricts a string to the names in a registry, as `Literal` would."""

    names: tuple[str, ...]

    def __get_pydantic_core_schema__(self, source: object, handler: object) -> CoreSchema:
        return core_schema.literal_schema(list(self.names))


class Settings(BaseModel):
    """A group of options. A field whose type is another `Settings` class includes that group.

    Users see one flat list of options: `of` sorts them into groups, and `flat` undoes that.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        protected_namespaces=(),
        defer_build=True,  # building every job's validator would slow --help
    )
    heading: ClassVar[str] = ""
    """The title of this group's flags in `--help`."""

    @classmethod
    def groups(cls) -> dict[str, type["Settings"]]:
        kinds: dict[str, Any] = {name: field.annotation for name, field in cls.model_fields.items()}
        return {
            name: kind for name, kind in kinds.items() if Settings in getattr(kind, "__mro__", ())
        }

    @classmethod
    def own_options(cls) -> dict[str, FieldInfo]:
        groups = cls.groups()
        return {name: field for name, field in cls.model_fields.items() if name not in groups}

    @classmethod
    def options(cls) -> dict[str, FieldInfo]:
        """Lists the options of every included group, and then this class's own."""
        included = (item for group in cls.groups().values() for item in group.options().items())
        return dict(included) | cls.own_options()

    @classmethod
    def takes_plugin_options(cls) -> bool:
        allowed = cls.model_config.get("extra") == "allow"
        return allowed or any(group.takes_plugin_options() for group in cls.groups().values())

    @classmethod
    def of(cls: type[_Self], options: Mapping[str, Any]) -> _Self:
        unknown = options.keys() - cls.options().keys()
        if unknown and not cls.takes_plugin_options():
            raise InputError(f"there is no option {flag(min(unknown))}")

        def share(kind: type[Settings], names: Iterable[str]) -> dict[str, Any]:
            taken = {*names, *(unknown if kind.takes_plugin_options() else ())}
            return {name: value for name, value in options.items() if name in taken}

        taken = cls.own_options().keys()  # a job may redefine an option of one of its groups
        groups = {
            name: g.of(share(g, g.options().keys() - taken)) for name, g in cls.groups().items()
        }
        own = {
            name: _respelt(options[name], choices_of(field))
            for name, field in cls.own_options().items()
            if name in options
        }
        if cls.model_config.get("extra") == "allow":
            own |= share(cls, ())
        return validated(cls, own | groups)

    def flat(self, mode: str = "python", only_given: bool = False) -> dict[str, Any]:
        """Returns the values of all options, or of those that the user set."""
        groups = self.groups()
        parts = (getattr(self, name).flat(mode, only_given) for name in groups)
        own = self.model_dump(mode=mode, exclude=set(groups), exclude_unset=only_given)
        return {name: value for part in parts for name, value in part.items()} | own

    def given(self) -> dict[str, Any]:
        return self.flat(only_given=True)

    def given_to_groups(self) -> dict[str, Any]:
        """Leaves out the job's own options, so that the rest can be passed on to a run."""
        return {name: v for name, v in self.given().items() if name not in self.own_options()}

    def refuse(self, names: Iterable[str], what: str) -> None:
        """Raises if any of these options was changed, since it would have no effect."""
        values = self.flat()
        fields = self.options()
        for name in names:
            if values[name] != fields[name].default:
                raise InputError(f"{flag(name)} does not apply to {what}")


def choices_of(field: FieldInfo) -> list[str]:
    """Lists the words that the option, or each of its items, may be."""

    def within(kind: object) -> list[str]:
        if isinstance(kind, OneOf):
            return list(kind.names)
        if get_origin(kind) is Literal:
            return list(map(str, get_args(kind)))
        return [choice for inner in get_args(kind) for choice in within(inner)]

    return [choice for kind in (field.annotation, *field.metadata) for choice in within(kind)]


def _respelt(value: Any, choices: list[str]) -> Any:
    """Takes a choice in any case, and with or without hyphens, as `single-stream`."""

    def folded(word: str) -> str:
        return word.lower().replace("-", "").replace("_", "")

    if choices and isinstance(value, list | tuple):
        return [_respelt(item, choices) for item in value]
    if not (choices and isinstance(value, str)):
        return value
    known = {folded(choice): choice for choice in choices}
    return ",".join(known.get(folded(word), word) for word in value.split(","))


def validated(kind: type[_Model], options: Mapping[str, Any]) -> _Model:
    """Builds a pydantic model, and words its first error as a complaint about a flag."""
    try:
        return kind(**options)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:  # a check of several options together
            raise InputError(first["msg"]) from None
        field = kind.model_fields.get(name := str(first["loc"][0]))
        name = name.upper() if field and is_operand(field) else flag(name)
        if first["type"] == "missing":
            raise InputError(f"{name} is required") from None
        cause = first["msg"].removeprefix("Value error, ")
        raise InputError(f"{name} {first['input']}: {cause}") from None


def option(default: Any, description: str) -> Any:
    return Field(default, description=description)


def operand(default: Any, description: str) -> Any:
    """Declares an option that the command line takes by position."""
    return Field(default, description=description, json_schema_extra={"operand": True})


def is_operand(field: FieldInfo) -> bool:
    return field.json_schema_extra == {"operand": True}


def option_or_switch(description: str) -> Any:
    """Declares an option whose flag may also stand alone, and then gives it `True`."""
    return Field(None, description=description, json_schema_extra={"switch": True})


def may_stand_alone(field: FieldInfo) -> bool:
    return field.json_schema_extra == {"switch": True}


def keyword_only(description: str) -> Any:
    """Declares an option that takes an object, and so has no flag."""
    return Field(None, description=description, json_schema_extra={"flag": False})


def has_flag(field: FieldInfo) -> bool:
    return field.json_schema_extra != {"flag": False}


def flag(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def as_typed(value: object) -> str:
    """Spells a value as it would be typed after its flag."""
    if isinstance(value, dict):
        return ",".join(f"{name}={item or ''}" for name, item in value.items())
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def read_config(file: Path) -> str:
    """Reads the text of a file that a person wrote."""
    with reading(file, "saved as UTF-8"), file.open(encoding="utf-8-sig") as stream:
        text = stream.read(_LARGEST_CONFIG + 1)
    if len(text) > _LARGEST_CONFIG:
        raise InputError(f"{file} is larger than 1 MB, the limit for a file of settings")
    return text
