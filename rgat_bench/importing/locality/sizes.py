"""Follows the numbers of nodes and edges through the user's own code.

Such a number may shape a new tensor. Any other use would differ on a subgraph. torch and PyG get
plain integers: they do not branch on a threshold, and their arithmetic shows between two probes.
"""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from cProfile import Profile
from functools import partial
from itertools import product
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

READS_A_SIZE = "reads the number of nodes or edges"
_LIBRARIES = ("torch", "torch_geometric", "torch_scatter", "torch_sparse")
_GENERATED_BY_PYG = ("_propagate", "_edge_updater")
_GIVEN_SIZES_BY_PYG = ("message", "aggregate", "update", "edge_update")
_DISPATCHERS = ("torch.overrides", "torch._tensor", "torch.utils._device")
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


class Size(torch.SymInt):
    """Is no `int`, so Python cannot use it unseen. torch's functions take it, as a `SymInt`."""

    def __init__(self, value: int, on_use: Callable[[], None], is_positive: bool = False) -> None:
        """A size that is positive in every subgraph may be compared with zero."""
        self.value = value
        self.on_use = on_use
        self.is_positive = is_positive

    def __repr__(self) -> str:
        return repr(self.value)


def _method(function: Callable[..., Any], keeps_a_size: bool = False) -> Callable[..., Any]:
    def method(self: Size, *others: Any) -> Any:
        result = function(self.value, *map(plain, others))
        if keeps_a_size and isinstance(result, int):
            return Size(result, self.on_use)
        # Two tensors that have the same rows have them in any subgraph.
        is_same = function in (operator.eq, operator.ne) and isinstance(others[0], Size)
        is_same = is_same and others[0].value == self.value
        is_guard = function is bool or (function in _COMPARISONS and plain(others) == (0,))
        if not (is_same or (is_guard and self.is_positive) or is_library(sys._getframe(1))):
            self.on_use()
        return result

    return method


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda left, right: function(right, left)


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow"):
    _function = getattr(operator, _name)
    _keeps = _name in ("add", "sub", "mul", "floordiv")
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


@contextmanager
def sizes_from_libraries(
    module: nn.Module, as_size: Callable[[object], Size | None], on_use: Callable[[], None]
) -> Iterator[None]:
    """Follows the counts that PyG hands to a user's layer, in a copy of the module.

    One that a library returns, as `Data.num_nodes` does, cannot be replaced, and so counts as used.
    """

    def followed(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(followed, value))
        return value if (size := as_size(value)) is None else size

    def call(method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        return method(*followed(arguments), **{key: followed(v) for key, v in named.items()})

    def on_event(frame: FrameType, event: str, value: object) -> None:
        if event == "return" and frame.f_back and has_size(followed(value)):
            caller = frame.f_back.f_globals
            is_ours = str(caller.get("__name__")).startswith("rgat_bench.")
            if _is_library(frame.f_globals) and not (is_ours or _is_library(caller)):
                on_use()

    for layer, name in product(module.modules(), _GIVEN_SIZES_BY_PYG):
        method = getattr(layer, name) if isinstance(layer, MessagePassing) else None
        if method and not _is_library(getattr(method, "__globals__", {})):
            setattr(layer, name, partial(call, method))
    earlier = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(earlier if callable(earlier) else None)
        if isinstance(earlier, Profile):
            earlier.enable()


def _length(value: Any) -> int:
    return value.size(0) if isinstance(value, Tensor) else len(value)


def _is_library(namespace: dict[str, Any]) -> bool:
    name = str(namespace.get("__name__"))
    return name.partition(".")[0] in _LIBRARIES or name.endswith(_GENERATED_BY_PYG)
