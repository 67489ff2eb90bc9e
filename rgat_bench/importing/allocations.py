"""Stops a forward pass before one of its operators takes more memory than there is."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from rgat_bench.importing.calling import tensors_in

_HEADROOM = 1.25  # for what an operator allocates beside its result


class Allocations(TorchDispatchMode):
    """Tells `check` beforehand the bytes that each operator needs, by running it on shapes."""

    def __init__(self, check: Callable[[int], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_dispatch__(
        self, operator: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        if not (operator.is_view or operator._schema.is_mutable):
            self._check(int(_HEADROOM * _result_bytes(operator, args, kwargs)))
        return operator(*args, **kwargs)


def _result_bytes(operator: Any, arguments: tuple, named: dict) -> int:
    with suppress(Exception):  # some results' sizes depend on the values
        shapes, options = tree_map_only(Tensor, lambda each: each.to("meta"), (arguments, named))
        if any(each.name == "device" for each in operator._schema.arguments):
            options |= {"device": torch.device("meta")}
        return sum(each.nbytes for each in tensors_in(operator(*shapes, **options)))
    return 0
