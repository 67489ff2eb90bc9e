"""Makes a module's `forward` the method that the user means, with the graph as its argument."""

import dis
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any

from torch import nn
from torch_geometric.data import Data, HeteroData

from rgat_bench.errors import InputError

_IS_INSIDE = ContextVar("is_inside", default=False)


def set_entry_point(module: nn.Module, method: str | None) -> None:
    """Changes the module, so that calling it still runs its hooks."""
    if method not in (None, "forward"):
        if not callable(getattr(module, str(method), None)):
            raise InputError(f"the model has no method {method!r}")
        module.forward = _Method(module, str(method))
    elif graph := _global_graph(getattr(module.forward, "__func__", None)):
        if helper := _other_reader(module, graph):
            raise InputError(
                f"the model's {helper} reads the script's {graph}, and so would not see the graph "
                f"that is measured; make {graph} an argument of forward, and pass it on"
            )
        module.forward = _WithGlobalGraph(module, graph)


class _Method:
    def __init__(self, module: nn.Module, method: str) -> None:
        self._module = module
        self.method = method

    @property
    def __signature__(self) -> inspect.Signature:
        method = getattr(self._module, self.method)
        return inspect.signature(method.forward if isinstance(method, nn.Module) else method)

    def __call__(self, *arguments: object, **named: object) -> object:
        if _IS_INSIDE.get():  # the method calls the module's own `forward`
            return type(self._module).forward(self._module, *arguments, **named)
        token = _IS_INSIDE.set(True)
        try:
            return getattr(self._module, self.method)(*arguments, **named)
        finally:
            _IS_INSIDE.reset(token)


class _WithGlobalGraph:
    """Runs a `forward` that takes nothing, with another graph in place of its script's."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self._module = module
        self._name = name

    def __call__(self, data: object) -> object:
        own: Any = type(self._module).forward
        variables = own.__globals__ | {self._name: data}
        return FunctionType(own.__code__, variables, closure=own.__closure__)(self._module)


def _global_graph(forward: Callable | None) -> str | None:
    if not isinstance(forward, FunctionType) or len(inspect.signature(forward).parameters) != 1:
        return None
    variables = forward.__globals__
    names = forward.__code__.co_names
    graphs = [name for name in names if isinstance(variables.get(name), Data | HeteroData)]
    return graphs[0] if len(graphs) == 1 else None


def _other_reader(module: nn.Module, graph: str) -> str | None:
    """Names a method, or a function that one calls, which reads this global beside `forward`."""
    forward: Any = type(module).forward
    variables = forward.__globals__
    kinds = {kind for layer in module.modules() for kind in type(layer).__mro__}
    own = (each for kind in kinds for name, each in vars(kind).items() if name != "__init__")
    members = (getattr(each, "fget", each) for each in own)
    waiting: list[Any] = [inspect.unwrap(each) for each in members if callable(each)]
    seen = set()
    while waiting:
        function = waiting.pop()
        is_in_script = isinstance(function, FunctionType) and function.__globals__ is variables
        if is_in_script and function not in seen:
            seen.add(function)
            names = set(_globals_read(function.__code__))
            if graph in names and function is not forward:
                return function.__name__
            waiting += [variables.get(name) for name in names]
    return None


def _globals_read(code: CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from _globals_read(step.argval)
