"""Watches one real forward pass of a module, and writes down the network that it computes.

Running the module, unlike tracing its source, follows any Python between its layers. What is not
understood matters only if it reaches the output.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch_geometric.nn import Aggregation, Linear, MessagePassing

from rgat_bench.graph.topology import Relation
from rgat_bench.models.importing.algebra import Algebra, Rows, UnsupportedError, zeros
from rgat_bench.models.importing.calling import Call, Caller, CallStack, tensors_in
from rgat_bench.models.importing.convolutions import CONVOLUTIONS, Ends
from rgat_bench.models.importing.functions import describe_call, is_unchanged
from rgat_bench.network.description import FEATURES, Network

_READ_NO_VALUES = {
    *("get", "size", "dim", "len", "numel"),
    *("is_floating_point", "is_contiguous", "is_inference"),
}


def trace(
    caller: Caller, x: Mapping[str, Tensor], edge_index: Mapping[Relation, Tensor]
) -> Network:
    """Raises UnsupportedError, which names the layer in the way."""
    tracer = _Tracer()
    for node_type, rows in x.items():
        tracer.note(rows, Rows(node_type, zeros(rows.shape[1]), layer=FEATURES))
    for relation, edges in edge_index.items():
        tracer.note(edges, relation)
    with tracer.watching(caller.module), _Interception(tracer):
        returned = caller.returned(x, edge_index)
    output = caller.logits_in(returned, x)
    tracer.forget_changed(output)
    meaning = tracer.meaning(output)
    if isinstance(meaning, UnsupportedError):
        raise meaning
    if not isinstance(meaning, Rows) or meaning.node_type != caller.seed_type:
        raise UnsupportedError(f"its output is not computed from each {caller.seed_type}'s row")
    return tracer.algebra.network_for(meaning, list(x))


class _Tracer(CallStack):
    """Maps each tensor to `Rows`, a `Stack`, a `Relation`, or the reason why it is unknown."""

    def __init__(self) -> None:
        super().__init__()
        self.algebra = Algebra()
        self._meanings: dict[int, tuple[Tensor, object]] = {}  # holding a tensor reserves its id
        self._versions: dict[int, int] = {}

    def note(self, tensor: Tensor, meaning: object) -> None:
        self._meanings[id(tensor)] = tensor, meaning
        self._versions[id(tensor)] = _version(tensor)

    def forget_changed(self, values: object) -> None:
        """Forgets what a tensor means if it was changed through another, such as a slice."""
        for tensor in tensors_in(values):
            if self._versions.get(id(tensor), version := _version(tensor)) != version:
                self.note(tensor, UnsupportedError("it changes rows in place, through a view"))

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
        if not any(id(tensor) in self._meanings for tensor in tensors_in((arguments, named))):
            return
        gives_values = not any(True for _ in tensors_in(result)) and name not in _READ_NO_VALUES
        if gives_values or name == "data":  # torch does not count a change made through `.data`
            raise UnsupportedError(f"{self.calls[-1]} calls {name}")

        def describe() -> object:
            if is_unchanged(name) and not _is_the_same(result, arguments[0]):
                raise UnsupportedError(f"changes the shape or type of its rows, with {name}")
            return describe_call(self.algebra, name, self.meaning(arguments), self.meaning(named))

        self._record((arguments, named), result, describe)

    def returned(self, call: Call, output: object) -> None:
        if call is self._convolution():
            self._record((call.arguments, call.named), output, lambda: self._convolve(call))

    def _convolution(self) -> Call | None:
        return next((call for call in self.calls if isinstance(call.layer, MessagePassing)), None)

    def _record(self, inputs: object, result: object, describe: Callable[[], object]) -> None:
        earlier = (self.meaning(tensor) for tensor in tensors_in(inputs))
        meaning: object = next((m for m in earlier if isinstance(m, UnsupportedError)), None)
        try:
            meaning = meaning or describe()
        except UnsupportedError as error:
            meaning = UnsupportedError(f"{self.calls[-1]} {error}")
        for tensor in tensors_in(result):
            self.note(tensor, meaning)

    def _convolve(self, call: Call) -> Rows:
        conv: Any = call.layer
        if type(conv) not in CONVOLUTIONS:
            raise UnsupportedError(f"is none of {', '.join(c.__name__ for c in CONVOLUTIONS)}")
        _require_stock_parts(conv)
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
        self._tracer.forget_changed((args, kwargs))
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", str(function)).strip("_")
        if name == "get" and getattr(function, "__self__", None) is Tensor.data:
            name = "data"
        self._tracer.called(name, args, kwargs or {}, result)
        return result


def _require_stock_parts(conv: MessagePassing) -> None:
    """A small graph might not show what a hook or a replaced part does to larger values."""
    own = vars(conv)
    steps = "propagate", "message", "aggregate", "update", "edge_update", "message_and_aggregate"
    hooks = (f"_{step}_forward_{kind}hooks" for step in steps for kind in ("", "pre_"))
    if any(own.get(name) for name in (*hooks, *steps, "forward")):
        raise UnsupportedError("has a hook or a replaced method")
    for name, part in conv.named_children():
        if not (type(part) in (Linear, torch.nn.Linear) or isinstance(part, Aggregation)):
            raise UnsupportedError(f"has a {name} that is not a plain linear layer")
        has_only_our_hooks = len(part._forward_hooks) == len(part._forward_pre_hooks) == 1
        if not has_only_our_hooks or "forward" in vars(part):
            raise UnsupportedError(f"has a hook or a replaced method in its {name}")


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _is_the_same(result: Any, argument: Any) -> bool:
    """A cast to fp32 or wider changes nothing, and nor does squeezing a single column."""
    shapes = {tensor.shape + (1,) * (tensor.ndim == 1) for tensor in (result, argument)}
    is_wide = result.dtype in (torch.float32, torch.float64)
    return len(shapes) == 1 and (is_wide or result.dtype == argument.dtype)
