"""Watches one real forward pass of a module, and writes down the network that it computes.

Running the module, unlike tracing its source, follows any Python between its layers. What is not
understood matters only if it reaches the output.
"""

import inspect
from collections.abc import Callable
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch_geometric.nn import Aggregation, HeteroDictLinear, HeteroLinear, Linear, MessagePassing
from torch_geometric.nn.parameter_dict import ParameterDict

from rgat_bench.graph.topology import Attribute
from rgat_bench.importing.algebra import Algebra, TracedRows, UnsupportedError, zeros
from rgat_bench.importing.calling import (
    Call,
    Caller,
    CallStack,
    ModuleError,
    tensors_in,
    users_code,
)
from rgat_bench.importing.convolutions import LAYERS
from rgat_bench.importing.functions import (
    MOVES,
    Truncated,
    describe_call,
    describe_move,
    is_unchanged,
)
from rgat_bench.importing.messages import Edges
from rgat_bench.importing.probes import Probe
from rgat_bench.network.description import FEATURES, Network

_MAKE_CONSTANTS = {"new_zeros", "new_ones", "zeros_like", "ones_like"}
_READ_NO_VALUES = {
    *("get", "size", "dim", "len", "numel"),
    *("is_floating_point", "is_contiguous", "is_inference"),
}


_PARTS_OF_ANY_KIND = ("nn", "act")  # these are traced, as the rest of the module is
_STOCK_PARTS = (
    *(Linear, HeteroLinear, HeteroDictLinear, nn.Linear, nn.Embedding, nn.Identity, nn.ReLU),
    *(nn.ModuleList, nn.ModuleDict, nn.ParameterDict, ParameterDict),
)
_REPLAYED_ROWS = 5


Traced = dict[str, Network | str]
"""Gives each node type its network, or else a sentence that names the layer in the way."""


def trace(caller: Caller, probe: Probe) -> Traced:
    """One pass serves every type."""
    tracer = _Tracer()
    traced: Traced = dict.fromkeys(probe.x, "it gives no output for this type on a small graph")
    try:
        with users_code():
            outputs = _watched_outputs(tracer, caller, caller.typed(probe))
    except ModuleError as error:
        is_explained = isinstance(error.cause, UnsupportedError)
        cause = (
            str(error.cause) if is_explained else f"it fails on a small graph, with {error.kind}"
        )
        return dict.fromkeys(probe.x, cause)
    for node_type, output in outputs.items():
        try:
            rows = tracer.rows_in(output, node_type)
            traced[node_type] = tracer.algebra.network_for(rows, list(probe.x))
        except UnsupportedError as error:
            traced[node_type] = str(error)
    return traced


def _watched_outputs(tracer: "_Tracer", caller: Caller, typed: Probe) -> dict[str, Tensor]:
    for node_type, rows in typed.x.items():
        tracer.note(rows, TracedRows(node_type, zeros(rows[0].numel()), layer=FEATURES))
    for (owner, name), rows in typed.attributes.items():
        tracer.note(rows, tracer.algebra.attribute(str(owner), name, rows[0].numel()))
    for relation, edges in typed.edge_index.items():
        tracer.note(edges, Edges(relation))
    for relation, matrix in typed.matrices.items():
        values = typed.attributes.get(Attribute(relation, caller.signature.matrix_values))
        tracer.note(matrix, Edges(relation, caller.signature.matrix_form, tracer.meaning(values)))
    with tracer.watching(caller.module), _Interception(tracer):
        returned = caller.returned(typed)
    return caller.outputs_by_type(returned, typed.x)


class _Tracer(CallStack):
    """Maps each tensor to `TracedRows`, a `Stack`, `Edges`, or the reason why it is unknown."""

    def __init__(self, algebra: Algebra | None = None) -> None:
        super().__init__()
        self.algebra = algebra or Algebra(self._through)
        self._meanings: dict[int, tuple[Tensor, object]] = {}  # holding a tensor reserves its id
        self._versions: dict[int, int] = {}
        self._dtype = torch.float32

    def rows_in(self, output: Tensor, node_type: str) -> TracedRows:
        self.forget_changed(output)
        if isinstance(meaning := self.meaning(output), UnsupportedError):
            raise meaning
        if not isinstance(meaning, TracedRows) or meaning.node_type != node_type:
            raise UnsupportedError(f"its output is not computed from each {node_type}'s row")
        return meaning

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

    def called(
        self, name: str, function: Callable, arguments: tuple, named: dict[str, Any], result: Any
    ) -> None:
        """Notes a torch function's result, unless a convolution called it."""
        if self._convolution() or not self.calls:
            return
        tracked = [each for each in tensors_in((arguments, named)) if id(each) in self._meanings]
        if not tracked or name in _MAKE_CONSTANTS:
            return
        gives_values = not any(True for _ in tensors_in(result)) and name not in _READ_NO_VALUES
        if gives_values or name == "data":  # torch does not count a change made through `.data`
            raise UnsupportedError(f"{self.calls[-1]} calls {name}")

        def describe() -> object:
            first = self.meaning(next(iter(arguments), None))
            if name in MOVES and len(tracked) == 1 and tracked[0] is next(iter(arguments), None):
                return describe_move(
                    self.algebra,
                    first,
                    tracked[0].shape,
                    lambda places: function(places, *arguments[1:], **named),
                )
            if is_unchanged(name) and not _is_the_same(result, arguments[0]):
                if isinstance(first, TracedRows) and result.dtype in (torch.int32, torch.int64):
                    return Truncated(first)
                raise UnsupportedError(f"changes the type of its rows, with {name}")
            return describe_call(self.algebra, name, self.meaning(arguments), self.meaning(named))

        self._record((arguments, named), result, describe)

    def returned(self, call: Call, output: object) -> None:
        if call is self._convolution():
            self._dtype = next((each.dtype for each in tensors_in(output)), self._dtype)
            self._record((call.arguments, call.named), output, lambda: self._convolve(call))

    def _convolution(self) -> Call | None:
        whole = (
            c for c in self.calls if isinstance(c.layer, MessagePassing) or type(c.layer) in LAYERS
        )
        return next(whole, None)

    def _record(self, inputs: object, result: Any, describe: Callable[[], Any]) -> None:
        """A description may have a meaning for each of several results, in a list or a dict."""
        earlier = (self.meaning(tensor) for tensor in tensors_in(inputs))
        meaning: Any = next((m for m in earlier if isinstance(m, UnsupportedError)), None)
        try:
            meaning = meaning or describe()
        except UnsupportedError as error:
            meaning = UnsupportedError(f"{self.calls[-1]} {error}")
        if isinstance(meaning, dict):
            meaning = [meaning[key] for key in result]
        meanings = meaning if type(meaning) is list else repeat(meaning)
        for tensor, own in zip(tensors_in(result), meanings, strict=False):
            self.note(tensor, own)

    def _convolve(self, call: Call) -> object:
        conv: Any = call.layer
        if not (describe := LAYERS.get(type(conv))):
            raise UnsupportedError("is not one of the layers that fused knows")
        _require_stock_parts(conv)
        bound = inspect.signature(conv.forward).bind(*call.arguments, **call.named).arguments
        given = {name: self.meaning(value) for name, value in bound.items() if value is not None}
        if extra := given.keys() - inspect.signature(describe).parameters.keys():
            raise UnsupportedError(f"is given {min(extra)}")
        try:
            return describe(self.algebra, conv, **given)
        except (TypeError, AttributeError):
            raise UnsupportedError("is not given the graph's own rows and edges") from None

    def _through(self, part: Callable[[Tensor], Tensor], rows: TracedRows) -> TracedRows:
        """Traces a part of the convolution that has just run, on rows of its own."""
        tracer = _Tracer(self.algebra)
        given = torch.zeros(_REPLAYED_ROWS, rows.width, dtype=self._dtype)
        tracer.note(given, rows)
        tracer.calls.append(Call("", nn.Sequential(), (), {}))  # so that it takes notes
        with _Interception(tracer):
            output = part(given)
        try:
            return tracer.rows_in(output, rows.node_type)
        except UnsupportedError as error:
            raise UnsupportedError(
                str(error).replace("Sequential.forward", "has a part that")
            ) from None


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
        self._tracer.called(name, function, args, kwargs or {}, result)
        return result


def _require_stock_parts(conv: MessagePassing) -> None:
    """A small graph might not show what a hook or a replaced part does to larger values."""
    own = vars(conv)
    steps = "propagate", "message", "aggregate", "update", "edge_update", "message_and_aggregate"
    hooks = (f"_{step}_forward_{kind}hooks" for step in steps for kind in ("", "pre_"))
    if any(own.get(name) for name in (*hooks, *steps, "forward")):
        raise UnsupportedError("has a hook or a replaced method")
    for name, part in conv.named_modules():
        if not name or name.partition(".")[0] in _PARTS_OF_ANY_KIND:
            continue
        if not (type(part) in _STOCK_PARTS or isinstance(part, Aggregation)):
            raise UnsupportedError(f"has a {name} that is not a plain linear layer")
        if any(map(is_lazy, part.parameters(recurse=False))):
            continue  # it has never run, so it still has the hook that would initialise it
        has_only_our_hooks = len(part._forward_hooks) == len(part._forward_pre_hooks) == 1
        if not has_only_our_hooks or "forward" in vars(part):
            raise UnsupportedError(f"has a hook or a replaced method in its {name}")


def _version(tensor: Tensor) -> int:
    """A sparse matrix's version rises even when it is only marked as coalesced."""
    is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided
    return tensor._version if is_dense and not tensor.is_inference() else 0


def _is_the_same(result: Any, argument: Any) -> bool:
    """A cast to fp32 or wider changes nothing, and nor does one from integers to int64."""
    is_wide = result.dtype in (torch.float32, torch.float64)
    keeps_integers = result.dtype == torch.int64 and not argument.is_floating_point()
    return is_wide or keeps_integers or result.dtype == argument.dtype
