"""Builds a command's flags from its settings class, which also validates them."""

import argparse
import re
import sys
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn, get_origin

from pydantic.fields import FieldInfo

from rgat_bench.errors import InputError
from rgat_bench.options.settings import (
    Settings,
    as_typed,
    flag,
    has_flag,
    is_operand,
    may_stand_alone,
)

Sections = dict[str, dict[str, FieldInfo]]
_TAKE_FLAGS = ("--base", "--new")
_HELP = {"-h", "--help", "--help-all"}


class Parser(argparse.ArgumentParser):
    """Only reads flags. The command line adds the help."""

    def __init__(self, program: str, settings: type[Settings]) -> None:
        super().__init__(
            program,
            add_help=False,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,  # an abbreviation would stop working when a flag is added
        )
        self._settings = settings
        self._added: dict[str, FieldInfo] = {}
        self.sections: Sections = {}
        """Holds the flags by heading. A backend's own are under its name, once it is named."""
        for heading, fields in _by_heading(settings):
            self._add(heading, fields)

    def options(self, arguments: list[str]) -> dict[str, Any]:
        """Parses flags spelt with hyphens or, as in some of MLCommons' tools, underscores."""
        spelt = [re.sub(r"^--[\w-]+", lambda m: m[0].replace("_", "-"), word) for word in arguments]
        spelt = _with_values_joined(spelt)
        if self._settings.takes_plugin_options():
            self._add_backend_flags(spelt)
        options, unknown = self.parse_known_args(spelt)
        if unknown:
            flags = [flag(name) for name, field in self._added.items() if not is_operand(field)]
            near = get_close_matches(unknown[0].partition("=")[0], flags, n=1, cutoff=0.7)
            hint = f"; did you mean {near[0]}?" if near else ""
            self.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        return vars(options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")

    def _add(self, heading: str, fields: dict[str, FieldInfo]) -> None:
        for name, field in fields.items():
            if name in self._added or not has_flag(field):
                continue
            self._added[name] = field
            self.sections.setdefault(heading, {})[name] = field
            if is_operand(field):
                count = "*" if get_origin(field.annotation) is tuple else "?"
                self.add_argument(name, nargs=count)
            else:
                self.add_argument(flag(name), **_how_to_read(field))

    def _add_backend_flags(self, arguments: list[str]) -> None:
        """Imports a backend only for an unknown flag or for its own help, since that is slow."""
        words = [part for word in arguments for part in word.split("=", 1)]
        lists = [value for word, value in pairwise(words) if word in ("--backend", "--backends")]
        named = lists[-1].split(",") if lists else []
        flags = {word for word in words if word.startswith("--") or word == "-h"}
        unknown = flags - {"--debug", "--version", *map(flag, self._added)}
        if not (unknown if named else unknown - _HELP):
            return
        from rgat_bench.backends.declarations import Declaration, built_in_options

        sys.path.append(str(Path.cwd()))  # for module:factory, as in the run's own process
        for name in named:
            self._add(name, Declaration.of(name).option_fields)
        if unknown - {*_HELP, *map(flag, self._added)}:
            for name, fields in built_in_options().items():  # the engine says whose they are
                self._add(name, fields)


def as_flags(options: Mapping[str, Any], backend: object = None) -> list[str]:
    """Spells options as they would be typed. They may be those of the backend that they name."""
    words = []
    for name, value in options.items():
        if value is True:
            words.append(flag(name))
        elif value is False:
            if _is_on_by_default(name, options.get("backend", backend)):
                words.append(flag(f"no_{name}"))
        elif value is not None:
            words += [flag(name), as_typed(value)]
    return words


def _is_on_by_default(name: str, backend: object) -> bool:
    """Only a backend's own options can be."""
    from rgat_bench.backends.declarations import Declaration

    field = Declaration.of(backend).option_fields.get(name) if isinstance(backend, str) else None
    return field is not None and field.default is True


def _with_values_joined(arguments: list[str]) -> list[str]:
    """Joins `--fanouts -1,-1` and `--new "--dtype int8"`, whose values look like flags."""
    joined: list[str] = []
    for word in arguments:
        follows_flag = joined and re.fullmatch(r"--[\w-]+", joined[-1])
        is_value = follows_flag and (re.match(r"-\d+,", word) or joined[-1] in _TAKE_FLAGS)
        joined.append(f"{joined.pop()}={word}" if is_value else word)
    return joined


def _by_heading(settings: type[Settings]) -> Iterator[tuple[str, dict[str, FieldInfo]]]:
    yield settings.heading, settings.own_options()
    for group in settings.groups().values():
        yield from _by_heading(group)


def _how_to_read(field: FieldInfo) -> dict[str, Any]:
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction if field.default is True else "store_true"}
    return {"nargs": "?", "const": True} if may_stand_alone(field) else {}
