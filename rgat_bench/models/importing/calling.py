"""Calls a user's module in the form that it takes, and tracks which of its layers is running."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, jit, nn
from torch_geometric.nn import MessagePassing

from rgat_bench.devices import CPU
from rgat_bench.errors import InputError
from rgat_bench.graph.features import differs_from_fp32
from rgat_bench.graph.topology import Relation
from rgat_bench.models.importing.probes import Probe
from rgat_bench.models.importing.taps import tapped_output
from rgat_bench.pickling import copied


class Caller(NamedTuple):
    module: nn.Module
    seed_type: str
    takes_dicts: bool
    featureless: frozenset[str]
    """These types are left out of the dict of features, as they are out of PyG's `x_dict`."""
    examples: dict[str, Tensor]
    """Has one of each type's rows, in the type of number that the module is given."""
    layer: str | None = None
    """The module has a tap on this layer, whose output stands for its own."""

    def __call__(
        self, x: Mapping[str, Tensor], edge_index: Mapping[Relation, Tensor], **more: object
    ) -> Tensor:
        """Returns a row of outputs for every node of the seed type."""
        rows = {name: x[name].to(example.dtype) for name, example in self.examples.items()}
        output = self.logits_in(self.returned(rows, edge_index, **more), rows)
        return output if output.ndim == 2 else output[:, None]

    @property
    def exact_types(self) -> list[str]:
        """Lists the node types whose rows the module would tell from their fp32 form."""
        return [name for name, row in self.examples.items() if differs_from_fp32(row.dtype)]

    def on(self, probe: Probe, **more: object) -> Tensor:
        x, edge_index = probe.copied()
        return self(x, edge_index, **more)

    def prepared(self, probe: Probe) -> Probe:
        """Returns a copy of the probe, in the types of number that the module is given."""
        x, edge_index = probe.copied()
        return Probe({t: x[t].to(row.dtype) for t, row in self.examples.items()}, edge_index)

    def converted(self, device: str = CPU, dtype: torch.dtype | None = None) -> "Caller":
        """Has its own copy of the module. A `dtype` applies to all that is not an integer."""
        examples = {
            name: row.to(dtype) if dtype and row.is_floating_point() else row
            for name, row in self.examples.items()
        }
        return self._replace(module=copied(self.module).to(device, dtype), examples=examples)

    def all_in(self, dtype: torch.dtype) -> "Caller":
        """Also converts integer features."""
        examples = {name: row.to(dtype) for name, row in self.examples.items()}
        return self._replace(examples=examples).converted(CPU, dtype)

    def returned(
        self, x: Mapping[str, Tensor], edge_index: Mapping[Relation, Tensor], **more: object
    ) -> Any:
        forward = partial(self._forward, x, edge_index, more)
        return tapped_output(self.layer, forward) if self.layer else forward()

    def _forward(
        self,
        x: Mapping[str, Tensor],
        edge_index: Mapping[Relation, Tensor],
        more: dict[str, object],
    ) -> Any:
        if not self.takes_dicts:
            return self.module(*x.values(), *edge_index.values(), **more)
        features = {name: rows for name, rows in x.items() if name not in self.featureless}
        return self.module(features, {tuple(r): edges for r, edges in edge_index.items()}, **more)

    def logits_in(self, output: Any, x: Mapping[str, Tensor]) -> Tensor:
        what = f"the model's {self.layer}" if self.layer else "the model"
        if isinstance(output, Mapping):
            if output.get(self.seed_type) is None:
                raise InputError(
                    f"{what} returns nothing for {self.seed_type}, only for "
                    f"{', '.join(map(str, output)) or 'no type'}; choose one with --node-type"
                )
            output = output[self.seed_type]
        if not (isinstance(output, Tensor) and output.is_floating_point()):
            found = getattr(output, "dtype", type(output).__name__)
            raise InputError(f"{what} must return logits, or a dict of them, not {found}")
        if output.ndim not in (1, 2) or len(output) != len(x[self.seed_type]):
            raise InputError(
                f"{what} must return a row for each {self.seed_type}; for "
                f"{len(x[self.seed_type])} of them it returns the shape {list(output.shape)}"
            )
        return output


class Call(NamedTuple):
    name: str
    layer: nn.Module
    arguments: tuple
    named: dict[str, Any]

    def __str__(self) -> str:
        kind = type(self.layer).__name__
        return f"{self.name} ({kind})" if self.name else f"{kind}.forward"


class CallStack:
    """Lists the layers that are running, outermost first. After an error, it shows where."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    @contextmanager
    def watching(self, module: nn.Module) -> Iterator[None]:
        layers = module.named_modules()  # a scripted one takes no hooks
        names = {layer: name for name, layer in layers if not isinstance(layer, jit.ScriptModule)}

        def enter(layer: nn.Module, arguments: tuple, named: dict[str, Any]) -> None:
            self.calls.append(Call(names[layer], layer, arguments, named))
            self.entered(self.calls[-1])

        def leave(layer: nn.Module, arguments: tuple, output: object) -> None:
            self.returned(self.calls[-1], output)
            self.calls.pop()

        with ExitStack() as hooks:
            for layer in names:
                hooks.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(leave, prepend=True))
            yield

    def culprit(self) -> Call | None:
        """Returns the convolution that is running, or else the innermost layer."""
        convolutions = [call for call in self.calls if isinstance(call.layer, MessagePassing)]
        return next(iter(convolutions or self.calls[-1:]), None)

    def entered(self, call: Call) -> None:
        """A subclass may take note of each layer's arguments."""

    def returned(self, call: Call, output: object) -> None:
        """A subclass may take note of each layer's output."""


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
