"""Watches each operator that torch runs, and notes whose rows it gives."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rgat_bench.importing.calling import tensors_in
from rgat_bench.importing.locality import rules
from rgat_bench.importing.locality.origins import NotLocalError, Origin, shares_memory
from rgat_bench.importing.locality.watch import Watch

_SHAPE_ARGUMENTS = {"size", "stride", "repeats", "minlength", "N", "batch_sizes"}
_PLACES_OF_MASKS = {"nonzero": 0, "index": 1, "index_put": 1, "masked_select": 1}
_SELECTED_ROWS = 23


class OperatorWatch(TorchDispatchMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch
        self._origins = watch.origins

    def __torch_dispatch__(
        self, operator: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if self._watch.is_passive:
            return operator(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():  # older torch would show our own calls to the watch
            if torch.is_inference_mode_enabled():  # there torch leaves composite operators whole
                with self:
                    if (
                        result := operator.decompose(*args, **(kwargs or {}))
                    ) is not NotImplemented:
                        return result
            return self._run(operator, list(args), kwargs or {})

    def _run(self, operator: Any, arguments: list, named: dict[str, Any]) -> object:
        name = operator.overloadpacket.__name__.strip("_").removesuffix("_impl")
        if (place := _PLACES_OF_MASKS.get(name)) is not None:
            arguments[place] = self._telling(arguments[place])
        defaults = {each.name: each.default_value for each in operator._schema.arguments}
        given = defaults | dict(zip(defaults, arguments, strict=False)) | named
        inputs = [] if name in rules.FILLS else list(tensors_in(given))
        self._watch.mark_unseen_writes(inputs)
        # An operator may overwrite its argument, so its rule comes first.
        origin = (
            self._origin_of(name, operator, given) if any(map(self._origins.has, inputs)) else None
        )
        result = operator(*arguments, **named)
        outputs = [tensor for tensor in tensors_in(result) if tensor.numel()]
        is_view = name in rules.LAYOUTS or (
            not operator._schema.is_mutable
            and any(shares_memory(output, each) for output in outputs for each in inputs)
        )
        if origin is None:
            self._note_new(name, given, outputs)
        elif is_view:
            self._check_view(name, given, inputs[0])
        elif isinstance(origin, Origin):
            self._watch.note(outputs, origin)
        elif not outputs or torch.Tag.dynamic_output_shape in operator.tags:
            self._watch.obstacle = str(origin)  # it decides what Python does next
        else:
            for output in outputs:  # a fault matters only if it reaches the module's output
                self._origins.mark_non_local(output, origin)
        return result

    def _origin_of(self, name: str, operator: Any, given: dict) -> Origin | NotLocalError:
        if fault := next(filter(None, map(self._origins.fault, tensors_in(given))), None):
            return fault
        try:
            origin = rules.result_of(
                name, torch.Tag.pointwise in operator.tags, given, self._origins
            )
        except NotLocalError as error:
            return NotLocalError(f"{self._watch.place} {error}")
        self._record(name, given)
        return origin

    def _telling(self, index: Any) -> Any:
        """Swaps a mask of rows for one that selects enough of them to show where they go.

        A mask that comes from the edges alone, such as one of self-loops, keeps its meaning.
        """
        if isinstance(index, list | tuple):
            return list(map(self._telling, index))
        is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.ndim == 1
        if not (is_mask and (rows := self._watch.rows(index))):
            return index
        if rows.origin.hops < 0 and not self._origins.is_every_node(rows.origin):
            return index
        rng = np.random.default_rng(index.tolist())
        mask = np.zeros(len(index), bool)
        mask[rng.permutation(len(mask))[:_SELECTED_ROWS]] = True
        self._watch.note([swapped := torch.from_numpy(mask)], rows.origin)
        return swapped

    def _note_new(self, name: str, given: dict, outputs: list[Tensor]) -> None:
        """A new tensor with a row for each node or edge belongs to them from the start."""
        if not (outputs and (name in rules.FILLS or name == "arange")):
            return
        found = [each for each in map(self._origins.of_length, outputs[0].shape) if each]
        if name == "arange" and found and outputs[0].tolist() == found[0].owners.tolist():
            self._watch.note(outputs, found[0]._replace(source_type=found[0].node_type))
        elif name != "arange" and found:
            self._record(name, {"value": given.get("fill_value")})
            self._watch.note(outputs, max(found, key=lambda origin: len(origin.owners)))

    def _check_view(self, name: str, given: dict, tensor: Tensor) -> None:
        if self._origins.fault(tensor) or (name in rules.LAYOUTS and "dtype" not in given):
            return
        with self._watch.paused():
            if "dim" not in given:
                raise rules.unknown(name)
            starts_whole = name == "slice" and not given["start"] and given["step"] == 1
            if not (starts_whole and (given["end"] or sys.maxsize) >= tensor.shape[given["dim"]]):
                rules.require_other_axis(name, given, self._origins)

    def _record(self, name: str, given: dict) -> None:
        constants = [self._summary(v) for key, v in given.items() if key not in _SHAPE_ARGUMENTS]
        self._watch.history.append((self._watch.place, f"{name} {constants}"))

    def _summary(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._summary, value))
        if not isinstance(value, Tensor):
            return value
        is_constant = value.numel() and not self._origins.has(value)
        return (float(value.min()), float(value.max())) if is_constant else "rows"
