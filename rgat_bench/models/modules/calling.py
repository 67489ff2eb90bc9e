"""Calls a user's module in the form that it takes, and tracks which of its layers is running."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, jit, nn

from rgat_bench.errors import InputError
from rgat_bench.graph.topology import Relation


class Caller(NamedTuple):
    module: nn.Module
    seed_type: str
    takes_dicts: bool
    featureless: frozenset[str]
    """These types are left out of the dict of features, as they are out of PyG's `x_dict`."""

    def __call__(self, x: Mapping[str, Tensor], edge_index: Mapping[Relation, Tensor]) -> Tensor:
        """Returns a row of outputs for every node of the seed type."""
        output = self.output(x, edge_index)
        return output if output.ndim == 2 else output[:, None]

    def output(self, x: Mapping[str, Tensor], edge_index: Mapping[Relation, Tensor]) -> Tensor:
        if self.takes_dicts:
            features = {name: rows for name, rows in x.items() if name not in self.featureless}
            output = self.module(features, {tuple(r): edges for r, edges in edge_index.items()})
        else:
            output = self.module(*x.values(), *edge_index.values())
        if isinstance(output, Mapping):
            if output.get(self.seed_type) is None:
                raise InputError(
                    f"the model returns nothing for {self.seed_type}, only for "
                    f"{', '.join(map(str, output)) or 'no type'}; choose one with --node-type"
                )
            output = output[self.seed_type]
        if not (isinstance(output, Tensor) and output.is_floating_point()):
            found = getattr(output, "dtype", type(output).__name__)
            raise InputError(f"the model must return logits, or a dict of them, not {found}")
        if output.ndim not in (1, 2) or len(output) != len(x[self.seed_type]):
            raise InputError(
                f"the model must return a row for each {self.seed_type}; for "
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

        def leave(layer: nn.Module, arguments: tuple, output: object) -> None:
            self.returned(self.calls[-1], output)
            self.calls.pop()

        with ExitStack() as hooks:
            for layer in names:
                hooks.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(leave, prepend=True))
            yield

    def returned(self, call: Call, output: object) -> None:
        """A subclass may take note of each layer's output."""
