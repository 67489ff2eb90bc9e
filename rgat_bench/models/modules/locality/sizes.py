"""Follows the numbers of nodes and edges through the user's own code.

Such a number may shape a new tensor. Any other use would differ on a subgraph. torch and PyG get
plain integers: they do not branch on a threshold, and their arithmetic shows between two probes.
"""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

_LIBRARIES = ("torch", "torch_geometric", "torch_scatter", "torch_sparse")
_GENERATED_BY_PYG = ("_propagate", "_edge_updater")
_DISPATCHERS = ("torch.overrides", "torch._tensor")


class Size(torch.SymInt):
    """Is no `int`, so Python cannot use it unseen. torch's functions take it, as a `SymInt`."""

    def __init__(self, value: int, on_use: Callable[[], None]) -> None:
        self.value, self.on_use = value, on_use

    def __repr__(self) -> str:
        return repr(self.value)


def _method(function: Callable[..., Any], keeps_a_size: bool = False) -> Callable[..., Any]:
    def method(self: Size, *others: Any) -> Any:
        result = function(self.value, *map(plain, others))
        if keeps_a_size and isinstance(result, int):
            return Size(result, self.on_use)
        # Two tensors that have the same rows have them in any subgraph.
        is_same = function in (operator.eq, operator.ne) and isinstance(others[0], Size)
        if not ((is_same and others[0].value == self.value) or is_library(sys._getframe(1))):
            self.on_use()
        return result

    return method


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda left, right: function(right, left)


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow"):
    _function, _keeps = getattr(operator, _name), _name in ("add", "sub", "mul", "floordiv")
    setattr(Size, f"__{_name}__", _method(_function, _keeps))
    setattr(Size, f"__r{_name}__", _method(_reflected(_function), _keeps))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "index"):
    setattr(Size, f"__{_name}__", _method(getattr(operator, _name)))
for _function in (bool, int, float, hash, format):
    setattr(Size, f"__{_function.__name__}__", _method(_function))


def plain(value: Any) -> Any:
    """Replaces each `Size` in a function's arguments with its integer."""
    if isinstance(value, Size):
        return value.value
    if isinstance(value, slice):
        return slice(*plain((value.start, value.stop, value.step)))
    if type(value) in (list, tuple, torch.Size):
        return type(value)([plain(item) for item in value])
    return {key: plain(item) for key, item in value.items()} if type(value) is dict else value


def has_size(value: Any) -> bool:
    if isinstance(value, slice):
        return has_size((value.start, value.stop, value.step))
    if isinstance(value, list | tuple | dict):
        return any(map(has_size, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Size)


def is_library(frame: FrameType) -> bool:
    """Says whether the code that called a torch function, in this frame, is torch's or PyG's."""
    while frame.f_back and frame.f_globals.get("__name__") in _DISPATCHERS:
        frame = frame.f_back
    return _is_library(frame.f_globals)


@contextmanager
def len_through_size(module: nn.Module) -> Iterator[None]:
    """Makes `len(rows)` mean `rows.size(0)` in the module's code, as `len` returns only an int."""
    holders = (holder for layer in module.modules() for holder in (layer, *type(layer).__mro__))
    functions = (f for holder in holders for f in vars(holder).values() if type(f) is FunctionType)
    spaces = [f.__globals__ for f in functions if "len" not in f.__globals__]
    spaces = [space for space in spaces if not _is_library(space)]
    for space in spaces:
        space["len"] = _length
    try:
        yield
    finally:
        for space in spaces:
            space.pop("len", None)


def _length(value: Any) -> int:
    return value.size(0) if isinstance(value, Tensor) else len(value)


def _is_library(namespace: dict[str, Any]) -> bool:
    name = str(namespace.get("__name__"))
    return name.partition(".")[0] in _LIBRARIES or name.endswith(_GENERATED_BY_PYG)
