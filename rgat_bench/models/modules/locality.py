"""Decides, from what a module calls, whether a node's subgraph gives its whole-graph output.

The module is watched on small graphs of the user's own rows. Whatever is not known to be local
counts as not local, and two graphs of different sizes must make it do the very same things.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, jit
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.nn import HGTConv

from rgat_bench.models.modules import operators
from rgat_bench.models.modules.calling import Call, Caller, CallStack
from rgat_bench.models.modules.origins import (
    NotLocalError,
    Origin,
    Origins,
    shares_memory,
    tensors_in,
)
from rgat_bench.models.modules.probes import Probe
from rgat_bench.models.modules.sizes import Size, has_size, is_library, len_through_size, plain

_READS_A_SIZE = "reads the number of nodes or edges"
_SELECTED_ROWS = 23
_SIZE_READERS = {"size", "shape", "numel", "nelement", "len", "nbytes"}
_SHAPE_TAKERS = operators.FILLS | {
    *("arange", "bincount", "broadcast_to", "expand", "repeat", "reshape", "unflatten", "view"),
    *("getitem", "setitem"),
}
_EXPORTERS = {"array", "data_ptr", "dlpack", "numpy", "tolist", "untyped_storage", "storage"}
_SHAPE_ARGUMENTS = {"size", "stride", "repeats", "minlength", "N", "batch_sizes"}


class Locality(NamedTuple):
    obstacle: str | None = None
    """Names the layer that is not known to be local, and says what it does."""
    hops: int = 0
    """A node's output reads the features of nodes this many edges away."""
    depth: int = 0
    """A subgraph needs this many hops. That is more than `hops` if a layer counts degrees."""


def find_locality(caller: Caller, probes: Iterable[Probe]) -> Locality:
    """Needs two probes to agree. It may try more, since a count may by chance equal a width."""
    for name, layer in caller.module.named_modules():
        if isinstance(layer, jit.ScriptModule):
            return Locality(f"{name or 'the model'} is TorchScript, which cannot be watched")
    obstacles, histories = [], list[list[tuple[str, str]]]()
    for probe in probes:
        watch = _Watch(caller, probe.with_last_node_isolated())
        if (found := watch.run()).obstacle:
            obstacles.append(found.obstacle)
        elif watch.history in histories:
            return found
        else:
            histories.append(watch.history)
    if len(histories) < 2:
        return Locality(max(obstacles, key=obstacles.count))
    steps = zip_longest(*histories[:2])
    layer, _ = next(first or second for first, second in steps if first != second)
    return Locality(f"{layer} {_READS_A_SIZE}")


class _Watch(CallStack):
    """Follows one forward pass. It raises no obstacle, since the module might catch that."""

    def __init__(self, caller: Caller, probe: Probe) -> None:
        super().__init__()
        self.history: list[tuple[str, str]] = []
        """Lists the layer of each operator on rows, and the operator with its constants."""
        self._caller, self._probe, self._is_paused = caller, caller.prepared(probe), False
        self._obstacle: str | None = None
        self._origins = origins = Origins({name: len(rows) for name, rows in probe.x.items()})
        for node_type, rows in self._probe.x.items():
            self._note_input(rows, origins.every_node[node_type]._replace(hops=0))
        for (source, _, target), edges in self._probe.edge_index.items():
            self._note_input(edges, Origin(target, edges[1].numpy(), depth=1, source_type=source))

    def run(self) -> Locality:
        module = self._caller.module
        try:
            with (
                self.watching(module),
                len_through_size(module),
                _Operators(self),
                _Functions(self),
            ):
                returned = self._caller.returned(*self._probe)
            output = self._caller.logits_in(returned, self._probe.x)
        except Exception as error:
            self._stop(f"fails on a part of the graph, with {type(error).__name__}")
        if self._obstacle:
            return Locality(self._obstacle)
        if fault := self._origins.fault(output):
            return Locality(str(fault))
        with self._unless_not_local():
            rows, seeds = (
                self._origins.rows(output),
                self._origins.every_node[self._caller.seed_type],
            )
            if rows and not rows.axis and rows.origin.has_rows_of(seeds):
                return Locality(None, max(0, rows.origin.hops), rows.origin.depth)
        return Locality(f"{self._place} does not compute each node's output from its own rows")

    def function_called(
        self, function: Callable, arguments: tuple, named: dict, caller: FrameType
    ) -> Any:
        """Sees what never becomes an operator: sizes, slices, and values that leave torch."""
        is_given_a_size, name = has_size((arguments, named)), _name_of(function)
        arguments, named = plain(arguments), plain(named)
        if self._is_passive:
            return function(*arguments, **named)
        tensor = arguments[0] if arguments and isinstance(arguments[0], Tensor) else None
        is_noted = tensor is not None and self._origins.has(tensor)
        if is_given_a_size and name not in _SHAPE_TAKERS:
            self._stop(_READS_A_SIZE)
        elif tensor is not None and name in ("getitem", "setitem"):
            self._check_slices(tensor, arguments[1])
        elif is_noted and name in _EXPORTERS:
            self._stop(f"takes values out of torch, with {name}")
        elif is_noted and (
            result := self._known_to_be_local(name, function, arguments, named, caller)
        ):
            return result[0]
        result = function(*arguments, **named)
        if tensor is not None and name in _SIZE_READERS and not is_library(caller):
            return self._followed(name, tensor, result, (*arguments[1:], *named.values()))
        return result

    def operator_called(self, operator: Any, arguments: tuple, named: dict) -> Any:
        if self._is_passive:
            return operator(*arguments, **named)
        name, given = (
            operator.overloadpacket.__name__.strip("_"),
            _by_name(operator, arguments, named),
        )
        name = name.removesuffix("_impl")
        inputs = [] if name in operators.FILLS else list(tensors_in(given))
        is_noted = any(map(self._origins.has, inputs))
        if is_noted and name in ("index", "index_put", "masked_select", "nonzero"):
            place = int(name != "nonzero")
            arguments = (
                *arguments[:place],
                self._telling(arguments[place]),
                *arguments[place + 1 :],
            )
            given = _by_name(operator, arguments, named)
        # An operator may overwrite its argument, so its rule comes first.
        origin = self._origin_of(name, operator, given) if is_noted else None
        result = operator(*arguments, **named)
        outputs = [tensor for tensor in tensors_in(result) if tensor.numel()]
        is_view = name in operators.LAYOUTS or (
            not operator._schema.is_mutable
            and any(shares_memory(output, each) for output in outputs for each in inputs)
        )
        if origin is None:
            self._note_constant(name, given, outputs)
        elif is_view:
            self._check_view(name, given)
        elif isinstance(origin, Origin):
            self._note_outputs(outputs, origin)
        elif not outputs or torch.Tag.dynamic_output_shape in operator.tags:
            self._obstacle = str(origin)  # it decides what Python does next
        else:
            for output in outputs:
                self._origins.spoil(output, origin)
        return result

    def entered(self, call: Call) -> None:
        """`HGTConv` joins all types' rows into one table, where the rules cannot follow them."""
        self._is_paused |= type(call.layer) is HGTConv

    def returned(self, call: Call, output: Any) -> None:
        if type(call.layer) is not HGTConv:
            return
        with self._unless_not_local():
            inputs = map(self._origins.rows, tensors_in((call.arguments, call.named)))
            given = [rows.origin for rows in inputs if rows]
            nodes = [origin for origin in given if not origin.source_type]
            edges = list(tensors_in((call.arguments, call.named)))[len(nodes) :]
            if not all(map(self._is_edge_index, edges)):
                raise NotLocalError("does not follow the graph's own edges")
            reach = nodes[0].joined(*given[: len(nodes)])
            reach = reach._replace(hops=reach.hops + 1, depth=reach.depth + 1).joined(*given)
            for node_type, rows in output.items():
                self._origins.note(rows, self._origins.every_node[node_type].joined(reach))
        self._is_paused = False

    @property
    def _is_passive(self) -> bool:
        return self._is_paused or bool(self._obstacle)

    @property
    def _place(self) -> str:
        """Names the innermost convolution that is running, or else the innermost layer."""
        return str(self.culprit() or f"{type(self._caller.module).__name__}.forward")

    def _stop(self, cause: object) -> None:
        self._obstacle = self._obstacle or f"{self._place} {cause}"

    @contextmanager
    def _unless_not_local(self) -> Iterator[None]:
        """Runs our own code unwatched, and takes its error as the obstacle."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        except NotLocalError as error:
            self._stop(error)
        finally:
            self._is_paused = was_paused

    def _note_input(self, tensor: Tensor, origin: Origin) -> None:
        with self._unless_not_local():
            self._origins.note(tensor, origin)
            self._origins.rows(tensor)

    def _telling(self, index: Any) -> Any:
        """Swaps a mask of rows for one that selects enough of them to show where they go.

        A mask that comes from the edges alone, such as one of self-loops, keeps its meaning.
        """
        if isinstance(index, list | tuple):
            return list(map(self._telling, index))
        if not (isinstance(index, Tensor) and index.dtype == torch.bool and index.ndim == 1):
            return index
        if not self._axis_length(index) or not (rows := self._origins.rows(index)):
            return index
        if rows.origin.hops < 0 and not self._origins.is_every_node(rows.origin):
            return index
        rng, mask = np.random.default_rng(index.tolist()), np.zeros(len(index), bool)
        mask[rng.permutation(len(mask))[:_SELECTED_ROWS]] = True
        self._origins.note(swapped := torch.from_numpy(mask), rows.origin)
        return swapped

    def _is_edge_index(self, tensor: Tensor) -> bool:
        return tensor.ndim == 2 and bool(
            (rows := self._origins.rows(tensor[1])) and rows.are_own_ids
        )

    def _origin_of(self, name: str, operator: Any, given: dict) -> Origin | NotLocalError:
        """A fault matters only if it reaches the output, so it is passed on as a value is."""
        if fault := next(filter(None, map(self._origins.fault, tensors_in(given))), None):
            return fault
        if name == "local_scalar_dense":
            return NotLocalError(f"{self._place} reads a value into Python")
        try:
            origin = operators.result_of(
                name, torch.Tag.pointwise in operator.tags, given, self._origins
            )
        except NotLocalError as error:
            return NotLocalError(f"{self._place} {error}")
        self._record(name, given)
        return origin

    def _note_outputs(self, outputs: list[Tensor], origin: Origin) -> None:
        for output in outputs:
            try:
                self._origins.note(output, origin)
            except NotLocalError as error:
                self._origins.spoil(output, NotLocalError(f"{self._place} {error}"))

    def _note_constant(self, name: str, given: dict, outputs: list[Tensor]) -> None:
        """A new tensor with a row for each node or edge belongs to them from the start."""
        if not (outputs and (name in operators.FILLS or name == "arange")):
            return
        found = [each for each in map(self._origins.of_length, outputs[0].shape) if each]
        if name == "arange" and found and outputs[0].tolist() == found[0].owners.tolist():
            self._note_outputs(outputs, found[0]._replace(source_type=found[0].node_type))
        elif name != "arange" and found:
            self._record(name, {"value": given.get("fill_value")})
            self._note_outputs(outputs, max(found, key=lambda origin: len(origin.owners)))

    def _check_view(self, name: str, given: dict) -> None:
        tensor = given["self"]
        if self._origins.fault(tensor) or (name in operators.LAYOUTS and "dtype" not in given):
            return
        with self._unless_not_local():
            if "dim" not in given:
                raise NotLocalError(f"calls {name}, which is not known to treat each row by itself")
            is_whole = name == "slice" and not given["start"] and given["step"] == 1
            if not (is_whole and (given["end"] or sys.maxsize) >= tensor.shape[given["dim"]]):
                operators.require_other_axis(name, given, self._origins)

    def _check_slices(self, tensor: Tensor, index: Any) -> None:
        """A bound that lies beyond a probe's last row would pass for the whole of it."""
        entries = [
            each for each in (index if type(index) is tuple else [index]) if each is not None
        ]
        split = next((n for n, each in enumerate(entries) if each is Ellipsis), len(entries))
        before = zip(entries[:split], tensor.shape, strict=False)
        after = zip(entries[:split:-1], reversed(tensor.shape), strict=False)
        counts = [len(origin.owners) for origin in self._origins.every_node.values()]
        for entry, size in [*before, *after]:
            if not isinstance(entry, slice) or (not entry.start and entry.stop in (None, size)):
                continue
            if size in counts or entry.stop in counts or self._axis_length(tensor) == size:
                self._stop("picks nodes or edges by their places")

    def _axis_length(self, tensor: Tensor) -> int | None:
        with self._unless_not_local():
            if not self._origins.fault(tensor) and (rows := self._origins.rows(tensor)):
                return len(rows.origin.owners)
        return None

    def _known_to_be_local(
        self, name: str, function: Callable, arguments: tuple, named: dict, caller: FrameType
    ) -> tuple[Tensor] | None:
        """Makes two calls unwatched, which read values only to check or to size a result."""
        options = [*arguments[1:], *named.values()]
        is_one_hot = name == "one_hot" and options and options[0] > 0
        is_sizing = name == "max" and not options and is_library(caller)
        if (is_one_hot or is_sizing) and not self._origins.fault(arguments[0]):
            with self._unless_not_local():
                rows = self._origins.rows(arguments[0])
                if rows and bool(rows.id_type) == is_sizing:
                    result = function(*arguments, **named)
                    self._note_outputs([result] if is_one_hot else [], rows.origin)
                    return (result,)
        return None

    def _followed(self, name: str, tensor: Tensor, result: Any, options: tuple) -> Any:
        """Returns the result of `size` or its like, with a `Size` for the number of rows."""
        varying = {self._axis_length(tensor)} | {
            len(o.owners) for o in self._origins.every_node.values()
        }
        if self._origins.fault(tensor):
            varying |= {size for size in tensor.shape if self._origins.of_length(size)}

        def followed(size: int, varies: bool) -> int | Size:
            return Size(size, lambda: self._stop(_READS_A_SIZE)) if varies else size

        if isinstance(result, torch.Size):
            return torch.Size([followed(size, size in varying) for size in result])  # type: ignore[misc]
        if name == "len" and result in varying:  # Python would turn a `Size` into an int
            self._stop(_READS_A_SIZE)
        if name in ("size", "len"):
            return followed(result, name == "size" and result in varying)
        return followed(result, not varying.isdisjoint(tensor.shape))

    def _record(self, name: str, given: dict) -> None:
        constants = [self._summary(v) for key, v in given.items() if key not in _SHAPE_ARGUMENTS]
        self.history.append((self._place, f"{name} {constants}"))

    def _summary(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._summary, value))
        if not isinstance(value, Tensor):
            return value
        is_constant = value.numel() and not self._origins.has(value)
        return (float(value.min()), float(value.max())) if is_constant else "rows"


class _Functions(TorchFunctionMode):
    def __init__(self, watch: _Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(
        self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        return self._watch.function_called(function, args, kwargs or {}, sys._getframe(1))


class _Operators(TorchDispatchMode):
    def __init__(self, watch: _Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(
        self, operator: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        return self._watch.operator_called(operator, args, kwargs or {})


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return (function.__self__.__name__ if name == "__get__" else name).strip("_")


def _by_name(operator: Any, arguments: tuple, named: dict) -> dict[str, Any]:
    parameters = operator._schema.arguments
    defaults = {each.name: each.default_value for each in parameters}
    return defaults | dict(zip(defaults, arguments, strict=False)) | named
