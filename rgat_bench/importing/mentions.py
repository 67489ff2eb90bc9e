"""Looks for names in the code that a module's author wrote, as a hint of how to call it."""

import inspect
from collections.abc import Iterator
from types import CodeType

from torch import nn


def mentions(module: nn.Module, *names: str) -> bool:
    """A name also counts with PyG's suffix `_dict`."""
    kinds = {kind for layer in module.modules() for kind in type(layer).__mro__}
    own = (kind for kind in kinds if not kind.__module__.startswith(("torch.", "torch_geometric.")))
    members = (
        inspect.unwrap(each) for kind in own for each in vars(kind).values() if callable(each)
    )
    codes = (each.__code__ for each in members if inspect.isfunction(each))
    return any(name.removesuffix("_dict") in names for code in codes for name in _names_in(code))


def _names_in(code: CodeType) -> Iterator[str]:
    for each in (*code.co_names, *code.co_consts, *code.co_varnames[: code.co_argcount]):
        if isinstance(each, CodeType):
            yield from _names_in(each)
        elif isinstance(each, str):
            yield each
