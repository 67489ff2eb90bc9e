"""Makes a command's flags from its settings, which also do the checking."""

import argparse
import re
from difflib import get_close_matches
from inspect import get_annotations
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from rgat_bench.errors import InputError
from rgat_bench.settings import Settings, as_typed, flag


class Parser(argparse.ArgumentParser):
    def __init__(self, program: str, settings: type[Settings], about: str, more: str = "") -> None:
        operands = [n.upper() for n, f in settings.model_fields.items() if f.json_schema_extra]
        super().__init__(
            program,
            usage=" ".join(["%(prog)s", *operands, "[flags]"]),
            description=about,
            epilog=more,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,  # an abbreviation would stop working when a flag is added
        )
        self._flags = [flag(n) for n in settings.model_fields if n.upper() not in operands]
        for heading, fields in _by_heading(settings).items():
            group = self.add_argument_group(heading) if heading else self
            for name, field in fields.items():
                if field.json_schema_extra:
                    count = "*" if get_origin(field.annotation) is tuple else "?"
                    group.add_argument(name, nargs=count, **_describe(name, field))
                else:
                    group.add_argument(flag(name), **_describe(name, field))

    def options(self, arguments: list[str]) -> dict[str, Any]:
        """MLCommons' tools spell some flags with underscores, so either spelling serves."""
        spelt = [re.sub(r"^--[\w-]+", lambda m: m[0].replace("_", "-"), word) for word in arguments]
        options, unknown = self.parse_known_args(spelt)
        if unknown:
            near = get_close_matches(unknown[0].partition("=")[0], self._flags, n=1, cutoff=0.7)
            hint = f"; did you mean {near[0]}?" if near else ""
            self.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        return vars(options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _by_heading(settings: type[Settings]) -> dict[str, dict[str, FieldInfo]]:
    groups: dict[str, dict[str, FieldInfo]] = {}
    for name, field in settings.model_fields.items():
        owner = next(kind for kind in settings.__mro__ if name in get_annotations(kind))
        groups.setdefault(vars(owner).get("heading", ""), {})[name] = field
    return groups


def _describe(name: str, field: FieldInfo) -> dict[str, Any]:
    text = (field.description or "").replace("%", "%%")
    if field.annotation is bool:
        return {"action": "store_true", "help": text}
    if field.is_required():
        text += " (required)"
    elif field.default is not None:
        text += f" (default: {as_typed(field.default)})"
    kinds = [field.annotation, *get_args(field.annotation)]
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    return {"help": text, "metavar": "|".join(choices) or name.rpartition("_")[2].upper()}
