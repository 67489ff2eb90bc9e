"""Puts a module in eval mode, as its own `eval` would, and never starts the user's training."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from torch import nn

_FLAGS = "mode", "training", "train"


def set_eval_mode(module: nn.Module) -> None:
    """Honours each overridden `train` and `eval`, unless it is really a loop of that name."""
    loops = [
        (layer, name)
        for layer in module.modules()
        for name, sets_the_mode in (("train", _is_usual_train), ("eval", _takes))
        if not sets_the_mode(getattr(layer, name))
    ]
    for layer, name in loops:
        vars(layer)[name] = partial(getattr(nn.Module, name), layer)
    is_set = False
    with suppress(Exception):  # a loop that looked like an override fails on its argument
        module.eval()
        is_set = not module.training
    for layer, name in loops:
        del vars(layer)[name]
    for layer in () if is_set else module.modules():
        layer.training = False


def _is_usual_train(method: Callable) -> bool:
    if not _takes(method, False) or _names_in(method) & {"backward", "step"}:
        return False
    first = next(iter(inspect.signature(method).parameters.values()))
    takes_a_flag = first.name in _FLAGS or isinstance(first.default, bool)
    return takes_a_flag or bool(_names_in(method) & {"train", "training"})


def _takes(method: Callable, *arguments: object) -> bool:
    with suppress(TypeError):
        inspect.signature(method).bind(*arguments)
        return True
    return False


def _names_in(method: Callable) -> set[str]:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return set(code.co_names) if code else {"train"}
