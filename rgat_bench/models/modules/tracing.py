"""Watches one real forward pass of a module, and writes down the stages that it computes.

Running the module, unlike tracing its source, follows any Python between its layers. What is not
understood matters only if it reaches the output.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch_geometric.nn import MessagePassing

from rgat_bench.graph.topology import Relation
from rgat_bench.models.modules.algebra import Algebra, Rows, UnsupportedError, zeros
from rgat_bench.models.modules.calling import Call, Caller, CallStack
from rgat_bench.models.modules.convolutions import CONVOLUTIONS, Ends
from rgat_bench.models.modules.functions import describe_call, is_unchanged
from rgat_bench.models.stages import Stage

_READ_NO_VALUES = {"get", "size", "dim", "len", "numel", "is_floating_point", "is_contiguous"}


def trace(
    caller: Caller, x: Mapping[str, Tensor], edge_index: Mapping[Relation, Tensor]
) -> list[Stage]:
    """Raises UnsupportedError, which names the layer in the way."""
    tracer = _Tracer()
    for node_type, rows in x.items():
        tracer.note(rows, Rows(node_type, zeros(rows.shape[1]), table=node_type))
    for relation, edges in edge_index.items():
        tracer.note(edges, relation)
    with tracer.watching(caller.module), _Interception(tracer):
        output = caller.output(x, edge_index)
    meaning = tracer.meaning(output)
    if isinstance(meaning, UnsupportedError):
        raise meaning
    if not isinstance(meaning, Rows) or meaning.node_type != caller.seed_type:
        raise UnsupportedError(f"its output is not computed from each {caller.seed_type}'s row")
    return tracer.algebra.stages_for(meaning)


class _Tracer(CallStack):
    """Maps each tensor to `Rows`, a `Stack`, a `Relation`, or the reason why it is unknown."""

    def __init__(self) -> None:
        super().__init__()
        self.algebra = Algebra()
        self._meanings: dict[int, tuple[Tensor, object]] = {}  # holding a tensor reserves its id

    def note(self, tensor: Tensor, meaning: object) -> None:
        self._meanings[id(tensor)] = tensor, meaning

    def meaning(self, value: Any) -> Any:
        """Replaces each tensor that came from the graph, and leaves constants as they are."""
        if type(value) in (list, tuple):
            return type(value)(map(self.meaning, value))
        if type(value) is dict:
            return {name: self.meaning(item) for name, item in value.items()}
        return self._meanings.get(id(value), (None, value))[1]

    def called(self, name: str, arguments: tuple, named: dict[str, Any], result: object) -> None:
        """Notes a torch function's result, unless a convolution called it."""
        if self._convolution() or not self.calls:
            return
        if not any(id(tensor) in self._meanings for tensor in _tensors((arguments, named))):
            return
        if not any(True for _ in _tensors(result)) and name not in _READ_NO_VALUES:
            raise UnsupportedError(f"{self.calls[-1]} calls {name}")

        def describe() -> object:
            if is_unchanged(name) and _form(result) != _form(arguments[0]):
                raise UnsupportedError(f"changes the shape or type of its rows, with {name}")
            return describe_call(self.algebra, name, self.meaning(arguments), self.meaning(named))

        self._record((arguments, named), result, describe)

    def returned(self, call: Call, output: object) -> None:
        if call is self._convolution():
            self._record((call.arguments, call.named), output, lambda: self._convolve(call))

    def _convolution(self) -> Call | None:
        return next((call for call in self.calls if isinstance(call.layer, MessagePassing)), None)

    def _record(self, inputs: object, result: object, describe: Callable[[], object]) -> None:
        earlier = (self.meaning(tensor) for tensor in _tensors(inputs))
        meaning: object = next((m for m in earlier if isinstance(m, UnsupportedError)), None)
        try:
            meaning = meaning or describe()
        except UnsupportedError as error:
            meaning = UnsupportedError(f"{self.calls[-1]} {error}")
        for tensor in _tensors(result):
            self.note(tensor, meaning)

    def _convolve(self, call: Call) -> Rows:
        conv: Any = call.layer
        if type(conv) not in CONVOLUTIONS:
            raise UnsupportedError(f"is none of {', '.join(c.__name__ for c in CONVOLUTIONS)}")
        given = inspect.signature(conv.forward).bind(*call.arguments, **call.named).arguments
        x, relation = self.meaning(given.pop("x")), self.meaning(given.pop("edge_index"))
        if extra := [name for name, value in given.items() if value is not None]:
            raise UnsupportedError(f"is given {extra[0]}")
        if conv.flow != "source_to_target" or not isinstance(relation, Relation):
            raise UnsupportedError("does not follow the graph's own edges")
        source, target = x if type(x) in (tuple, list) else (x, x)
        types = [rows.node_type for rows in (source, target) if isinstance(rows, Rows)]
        if types != [relation.source, relation.target]:
            raise UnsupportedError("is not given the rows of both ends of its edges")
        return CONVOLUTIONS[type(conv)](self.algebra, conv, Ends(source, target, relation))


class _Interception(TorchFunctionMode):
    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", str(function)).strip("_")
        self._tracer.called(name, args, kwargs or {}, result)
        return result


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _form(tensor: Any) -> tuple[tuple[int, ...], torch.dtype]:
    """A single column counts as the same form as a plain vector, which `squeeze` makes of it."""
    return tensor.shape + (1,) * (tensor.ndim == 1), tensor.dtype
