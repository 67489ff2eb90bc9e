"""Watches what never becomes an operator: sizes, slices, and values that leave torch."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rgat_bench.importing.locality.rules import FILLS
from rgat_bench.importing.locality.sizes import READS_A_SIZE, has_size, is_library, plain
from rgat_bench.importing.locality.watch import Watch

_SIZE_READERS = {"size", "shape", "numel", "nelement", "len", "nbytes"}
_SHAPE_TAKERS = FILLS | {
    *("arange", "bincount", "broadcast_to", "expand", "repeat", "reshape", "unflatten", "view"),
    *("getitem", "setitem"),
}
_EXPORTERS = {"array", "data_ptr", "dlpack", "numpy", "tolist", "untyped_storage", "storage"}


class FunctionWatch(TorchFunctionMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch
        self._node_counts = {len(nodes.owners) for nodes in watch.origins.every_node.values()}

    def __torch_function__(
        self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        watch = self._watch
        name = _name_of(function)
        arguments = plain(args)
        named = plain(kwargs or {})
        if not watch.is_passive and has_size((args, kwargs)) and name not in _SHAPE_TAKERS:
            watch.stop(READS_A_SIZE)
        if watch.is_passive or not (arguments and isinstance(tensor := arguments[0], Tensor)):
            return function(*arguments, **named)
        options = [*arguments[1:], *named.values()]
        by_library = is_library(sys._getframe(1))
        if name in ("getitem", "setitem"):
            self._check_slices(tensor, options[0])
        elif name in _EXPORTERS and watch.origins.has(tensor):
            watch.stop(f"takes values out of torch, with {name}")
        elif name in ("one_hot", "max") and (rows := watch.rows(tensor)):
            # These two read values into Python only to check them, or to size a result.
            is_one_hot = name == "one_hot" and options and options[0] > 0 and not rows.id_type
            if is_one_hot or (name == "max" and not options and rows.id_type and by_library):
                with watch.paused():
                    result = function(*arguments, **named)
                    watch.note([result] if is_one_hot else [], rows.origin)
                    return result
        result = function(*arguments, **named)
        is_users_read = name in _SIZE_READERS and not by_library
        return self._followed(name, tensor, result) if is_users_read else result

    def _check_slices(self, tensor: Tensor, index: Any) -> None:
        """A bound that lies beyond a probe's last row would pass for the whole of it."""
        entries = [
            each for each in (index if type(index) is tuple else [index]) if each is not None
        ]
        split = next((n for n, each in enumerate(entries) if each is Ellipsis), len(entries))
        before = zip(entries[:split], tensor.shape, strict=False)
        after = zip(entries[:split:-1], reversed(tensor.shape), strict=False)
        for entry, size in [*before, *after]:
            is_part = isinstance(entry, slice) and (entry.start or entry.stop not in (None, size))
            if is_part and (size in self._counts_in(tensor) or entry.stop in self._node_counts):
                self._watch.stop("picks nodes or edges by their places")

    def _followed(self, name: str, tensor: Tensor, result: Any) -> Any:
        """Returns the result of `size` or its like, with a `Size` for a number of rows."""
        counts = self._counts_in(tensor)

        def followed(size: int, varies: bool) -> Any:
            return self._watch.followed(size) if varies else size

        if isinstance(result, torch.Size):
            return torch.Size([followed(size, size in counts) for size in result])
        if name == "len" and result in counts:  # Python would turn a `Size` into an int
            self._watch.stop(READS_A_SIZE)
        if name in ("size", "len"):
            return followed(result, name == "size" and result in counts)
        if name == "numel" and counts <= self._watch.counts:
            return self._watch.followed(result, is_positive=True) if counts else result
        return followed(result, bool(counts))

    def _counts_in(self, tensor: Tensor) -> set[int]:
        """Returns those of the tensor's sizes that count nodes or edges."""
        if rows := self._watch.rows(tensor):
            return {len(rows.origin.owners)}
        if self._watch.origins.fault(tensor):
            return set(filter(self._watch.origins.of_length, tensor.shape))
        return self._node_counts.intersection(tensor.shape)


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return (function.__self__.__name__ if name == "__get__" else name).strip("_")
