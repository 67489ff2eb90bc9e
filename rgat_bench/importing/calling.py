"""Calls a user's module in the form that it takes, and tracks which of its layers is running."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, jit, nn
from torch.func import functional_call
from torch.nn.parameter import is_lazy
from torch_geometric.nn import MessagePassing

from rgat_bench.errors import InputError
from rgat_bench.graph.features import differs_from_fp32
from rgat_bench.graph.source import GraphSource
from rgat_bench.graph.topology import Attribute, Graph
from rgat_bench.host.devices import CPU
from rgat_bench.importing.arguments import Form, arguments_for, matrices_for
from rgat_bench.importing.probes import Probe
from rgat_bench.importing.signatures import Signature
from rgat_bench.importing.taps import tapped_output
from rgat_bench.models.locks import TABLE_SWAPPING
from rgat_bench.options.pickling import copied

GIVEN_NODES: ContextVar[Mapping[str, Sized]] = ContextVar("given_nodes")
"""Has an item for each node of the graph that the module is being called on, by type."""


class TooLargeError(InputError):
    """A pass over the whole graph does not fit in memory."""


class ModuleError(InputError):
    """The user's code has failed while it was being imported. Its own error is `cause`."""

    def __init__(self, message: str, cause: Exception | None = None) -> None:
        super().__init__(message)
        self.cause = cause or self
        self.kind = type(self.cause).__name__


@contextmanager
def users_code(graph: str = "a small graph") -> Iterator[None]:
    """Wraps a call of the user's module, so that the importer can catch its errors and not ours."""
    try:
        yield
    except (TooLargeError, ModuleError):
        raise
    except InputError as error:
        raise ModuleError(str(error), error) from error
    except Exception as error:
        cause = str(error).partition("\n")[0]
        message = f"the model fails on {graph}, with {type(error).__name__}: {cause}"
        raise ModuleError(message, error) from error


class Caller(NamedTuple):
    module: nn.Module
    seed_type: str
    signature: Signature
    form: Form
    examples: dict[str, Tensor]
    """Has one of each type's rows, in the type of number that the module is given."""
    flat_types: frozenset[str] = frozenset()
    """These types' one column of features is given as a vector."""
    attributes: dict[Attribute, np.ndarray] = {}  # noqa: RUF012
    """The module takes these, whose edges are in the order of `GraphSource.given_edges`."""
    own_tables: frozenset[Attribute] = frozenset()
    """These attributes are the module's own tensors, which have a row for each node."""
    float_type: torch.dtype | None = None
    """Attributes that are not integers are converted to this."""
    layer: str | None = None
    """The module has a tap on this layer, whose output stands for its own."""
    output_place: int | None = None
    """Says which item of a tuple is the output. None takes the first that could be."""
    wide_features: Mapping[str, Tensor] = {}
    """These sparse features are given whole, so the module runs only on the whole graph."""
    sparse_layouts: Mapping[str, torch.layout] = {}
    """The module insists on these types' rows as a sparse matrix."""

    def __call__(self, given: Probe) -> Tensor:
        """Returns a row of outputs for every node of the seed type."""
        return self.output(self.typed(given))

    def output(self, typed: Probe) -> Tensor:
        return self.output_of(partial(self._forward, typed), typed.x)

    def output_of(self, forward: Callable[[], object], x: Mapping[str, Sized]) -> Tensor:
        """Makes any call of the module, and finds the seed type's rows in what it gives."""
        output = self.logits_in(self._returned_by(forward, x), x)
        return output if output.ndim == 2 else output[:, None]

    @property
    def exact_types(self) -> list[str]:
        """Lists the node types whose rows the module would tell from their fp32 form."""
        return [name for name, row in self.examples.items() if differs_from_fp32(row.dtype)]

    def probe(self, dataset: GraphSource, nodes: int) -> Probe:
        """Is empty where the user's graph is."""
        return self.full_probe(dataset, nodes).without(self.form.empty_parts)

    def full_probe(self, dataset: GraphSource, nodes: int) -> Probe:
        """Has nodes of every type and edges of every relation, as a call's additions could."""
        tables = {key.name for key in self.own_tables}
        named = [*self.module.named_parameters(), *self.module.named_buffers()]
        shapes = [tuple(t.shape) for name, t in named if not (is_lazy(t) or name in tables)]
        shapes += [rows.shape[1:] for rows in self.attributes.values()]
        probe = Probe.with_rows_of(dataset, nodes, self.attributes, set(chain(*shapes)))
        is_coalesced = self.signature.takes_matrix and self.signature.matrix_form == "coo"
        return probe.without_repeats() if is_coalesced else probe

    def graph_in(self, dataset: GraphSource) -> Graph:
        """Returns the dataset's graph, with the attributes that the module takes."""
        attributes = {
            key: values if key in self.own_tables else dataset.stored_attribute(key)
            for key, values in self.attributes.items()
        }
        return replace(dataset.graph, attributes=attributes) if attributes else dataset.graph

    def on(self, probe: Probe) -> Tensor:
        """Is the importer's way to call the module. It raises `ModuleError` for any failure."""
        given = probe.copied()
        with users_code():
            return self(given)

    def for_type(self, node_type: str) -> "Caller":
        return self._replace(seed_type=node_type)

    def outputs_by_type(self, returned: Any, x: Mapping[str, Sized]) -> dict[str, Tensor]:
        """Finds the rows of each type that the module gives outputs for, and of the seed type."""
        found = {self.seed_type: self.logits_in(returned, x)}
        for node_type in x.keys() - found.keys():
            with suppress(InputError):
                found[node_type] = self.for_type(node_type).logits_in(returned, x)
        return found

    def typed(self, given: Probe) -> Probe:
        """Returns the tensors in the shapes and the types of number that the module is given."""
        x = {name: given.x[name].to(row.dtype) for name, row in self.examples.items()}
        x |= {name: x[name][:, 0] for name in self.flat_types}
        x |= {name: x[name].new_empty(len(x[name]), 0) for name in self.form.zero_width_types}
        x |= {name: x[name].to_sparse(layout=each) for name, each in self.sparse_layouts.items()}
        x |= {name: rows.to(x[name], copy=True) for name, rows in self.wide_features.items()}
        attributes = {
            key: rows.to(self.float_type or rows.dtype) if rows.is_floating_point() else rows
            for key, rows in given.attributes.items()
        }
        typed = Probe(x, given.edge_index, attributes)
        return typed._replace(
            matrices=matrices_for(self.signature, typed, self.float_type or torch.float32)
        )

    def converted(self, device: str = CPU, dtype: torch.dtype | None = None) -> "Caller":
        """Has its own copy of the module. A `dtype` applies to all that is not an integer."""
        examples = {
            name: row.to(dtype) if dtype and row.is_floating_point() else row
            for name, row in self.examples.items()
        }
        module = copied(self.module)
        if device != CPU:
            module.to(device)  # an overridden `to` may move more, and may return nothing
        if dtype:
            with users_code():
                nn.Module.to(module, dtype)
        return self._replace(module=module, examples=examples, float_type=dtype or self.float_type)

    def all_in(self, dtype: torch.dtype) -> "Caller":
        """Also converts integer features."""
        examples = {name: row.to(dtype) for name, row in self.examples.items()}
        return self._replace(examples=examples).converted(CPU, dtype)

    def returned(self, typed: Probe) -> Any:
        return self._returned_by(partial(self._forward, typed), typed.x)

    def _returned_by(self, forward: Callable[[], object], x: Mapping[str, Sized]) -> Any:
        """A dict that is not by node type, as of logits and embeddings, becomes a tuple."""
        token = GIVEN_NODES.set(x)
        try:
            value = tapped_output(self.layer, self.seed_type, forward) if self.layer else forward()
        finally:
            GIVEN_NODES.reset(token)
        if isinstance(value, Mapping) and value and not value.keys() & x.keys():
            return tuple(value.values())
        return value

    def _forward(self, typed: Probe) -> Any:
        named = arguments_for(self.signature, typed, self.form)
        first = tuple(map(named.pop, list(named)[: self.signature.positional]))
        if not self.own_tables:
            return self.module(*first, **named)
        tables = {key.name: typed.attributes[key] for key in self.own_tables}
        with TABLE_SWAPPING:  # `functional_call` changes the module for as long as it runs
            return functional_call(self.module, tables, first, named)

    def outputs_in(self, returned: Sequence[Any], x: Mapping[str, Sized]) -> dict[int, Tensor]:
        """Returns the items of a tuple that could be the output, by their places."""
        found = {}
        for place, item in enumerate(returned):
            with suppress(InputError):
                found[place] = self._rows_in(item, x)
        return found

    def logits_in(self, returned: Any, x: Mapping[str, Sized]) -> Tensor:
        if not isinstance(returned, tuple | list) or not returned:
            return self._rows_in(returned, x)
        if self.output_place is None:
            return self._rows_in(returned[min(self.outputs_in(returned, x), default=0)], x)
        if self.output_place >= len(returned):
            raise InputError(
                f"--model-output counts from 0, and the model returns {len(returned)} items"
            )
        return self._rows_in(returned[self.output_place], x)

    def _rows_in(self, output: Any, x: Mapping[str, Sized]) -> Tensor:
        what = f"the model's {self.layer}" if self.layer else "the model"
        if isinstance(output, Mapping):
            if output.get(self.seed_type) is None:
                raise InputError(
                    f"{what} returns nothing for {self.seed_type}, only for "
                    f"{', '.join(map(str, output)) or 'no type'}; choose one with --node-type"
                )
            output = output[self.seed_type]
        if not (
            isinstance(output, Tensor)
            and output.is_floating_point()
            and output.layout == torch.strided
        ):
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


Run = Callable[[Caller, CallStack], Tensor]
"""Gives a module's output on some graph, while the stack watches."""


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
