"""Presents a command's options as the parameters of a Python function."""

import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator
from difflib import get_close_matches
from inspect import Parameter
from os import PathLike
from typing import Any, TypeVar, get_origin

from rgat_bench.errors import InputError, RunError
from rgat_bench.host.limits import require_supported_system
from rgat_bench.options.settings import Settings, flag

_Result = TypeVar("_Result")
_FLAG = re.compile(r"(?<![^\s(])--([a-z][a-z0-9-]*)")


def takes_options(
    settings: type[Settings], *positional: str
) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """Gives a function of `**options` a real signature, and errors that name its keywords.

    The command line calls the undecorated function, whose errors name the flags.
    """

    def decorate(function: Callable[..., _Result]) -> Callable[..., _Result]:
        own = list(inspect.signature(function).parameters.values())[:-1]  # such as `self`

        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> _Result:
            try:
                require_supported_system()
                by_position = _named(arguments[len(own) :], positional, settings)
                if twice := by_position.keys() & options.keys():
                    raise InputError(f"{min(twice)} is given twice")
                return function(*arguments[: len(own)], **by_position, **options)
            except (InputError, RunError) as error:
                message = _with_suggestion(str(error), settings.options(), options)
                error.args = (in_keywords(message, [*arguments, *options.values()]),)
                raise

        call.__signature__ = inspect.Signature([*own, *_parameters(settings, positional)])  # type: ignore[attr-defined]
        call.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *_descriptions(settings)])
        return call

    return decorate


def _named(values: tuple, names: tuple[str, ...], settings: type[Settings]) -> dict[str, Any]:
    if len(values) > len(names):
        if not names or get_origin(settings.options()[names[-1]].annotation) is not tuple:
            raise InputError(f"only {' and '.join(names) or 'no option'} can be given by position")
        values = (*values[: len(names) - 1], values[len(names) - 1 :])
    return dict(zip(names, values, strict=False))


def _parameters(settings: type[Settings], positional: tuple[str, ...]) -> Iterator[Parameter]:
    fields = settings.options()
    for name in dict.fromkeys([*positional, *fields]):
        kind = Parameter.POSITIONAL_OR_KEYWORD if name in positional else Parameter.KEYWORD_ONLY
        default = Parameter.empty if fields[name].is_required() else fields[name].default
        yield Parameter(name, kind, default=default)
    if settings.takes_plugin_options():
        yield Parameter("backend_options", Parameter.VAR_KEYWORD)


def _descriptions(settings: type[Settings]) -> Iterator[str]:
    for name, field in settings.options().items():
        line = in_keywords(f"{name}: {field.description}")
        yield textwrap.fill(line, 96, subsequent_indent="    ")


def _with_suggestion(message: str, known: Collection[str], given: Collection[str]) -> str:
    for unknown in set(given) - set(known):
        near = get_close_matches(unknown, known, n=1, cutoff=0.7)
        if near and re.search(rf"no option {re.escape(flag(unknown))}(;|$)", message):
            return f"{message}; did you mean {flag(near[0])}?"
    return message


def in_keywords(message: str, values: Iterable[object] = ()) -> str:
    """Respells each flag, unless it is part of a text that the user gave."""
    texts = " ".join(str(value) for value in values if isinstance(value, str | PathLike))
    return _FLAG.sub(lambda m: m[0] if m[0] in texts else f"`{m[1].replace('-', '_')}`", message)
