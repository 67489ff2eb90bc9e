"""Records every operator that follows from the rows of some pairs, to make a `Decoder`."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.functional import normalize
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from rgat_bench.links.decoder import Decoder

RECORDED_PAIRS = 1009
"""This is a prime, so that a size which is a multiple of it has come from the number of pairs."""
_SMALLEST_NORM = 1e-8  # as in torch's `cosine_similarity`
RowDecoder = Callable[[Tensor, Tensor], Tensor]


def _dot(sources: Tensor, targets: Tensor) -> Tensor:
    return (sources * targets).sum(-1)


def _cosine(sources: Tensor, targets: Tensor) -> Tensor:
    return _dot(normalize(sources, eps=_SMALLEST_NORM), normalize(targets, eps=_SMALLEST_NORM))


NAMED_DECODERS: dict[str, RowDecoder] = {"dot": _dot, "cosine": _cosine}


class UnsplitError(Exception):
    """Says why a module is not an encoder followed by something that reads only two rows."""


def named_decoder(name: str, width: int) -> Decoder:
    with Recorder() as recorder:
        rows = [recorder.rows(side, 0, torch.zeros(RECORDED_PAIRS, width)) for side in (0, 1)]
        scores = NAMED_DECODERS[name](*rows)
    return recorder.decoder(scores, (width, width))


class Recorder(TorchDispatchMode):
    """Any other tensor that those operators read becomes a constant."""

    def __init__(self) -> None:
        super().__init__()
        self._graph = fx.Graph()
        self._constants = nn.Module()
        self._count, *self._sides = map(self._graph.placeholder, ("count", "sources", "targets"))
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}  # holding a tensor reserves its id

    def rows(self, side: int, first_column: int, rows: Tensor) -> Tensor:
        """Says that these rows stand for some columns of the sources' (0) or targets' (1) rows."""
        if not rows.is_floating_point():
            raise UnsplitError("it reads integers at the ends of a pair")
        aten = torch.ops.aten
        end = first_column + rows[0].numel()
        node = self._graph.call_function(
            aten.slice.Tensor, (self._sides[side], 1, first_column, end)
        )
        if rows.ndim != 2:
            node = self._graph.call_function(aten.reshape.default, (node, [-1, *rows.shape[1:]]))
        if rows.dtype != torch.float32:
            node = self._graph.call_function(aten._to_copy.default, (node,), {"dtype": rows.dtype})
        self._note(rows, node)
        return rows

    def has_made(self, value: object) -> bool:
        return id(value) in self._nodes

    def decoder(self, scores: Tensor, widths: tuple[int, int]) -> Decoder:
        if not self.has_made(scores):
            raise UnsplitError("its scores do not come from the rows of the pairs' nodes")
        for side, width in zip(self._sides, widths, strict=True):
            side.meta["shape"] = torch.Size([RECORDED_PAIRS, width])
        self._graph.output(self._nodes[id(scores)][1])
        self._graph.eliminate_dead_code()
        try:
            return Decoder(fx.GraphModule(self._constants, self._graph), widths)
        except RuntimeError as error:
            raise UnsplitError("its decoder depends on the number of pairs") from error

    def __torch_dispatch__(
        self, function: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if any(map(self.has_made, tree_leaves((args, kwargs)))):
            step = _without_side_effects(function)
            self._note(
                result, self._graph.call_function(step, *tree_map(self._arg, (args, kwargs)))
            )
        return result

    def _arg(self, value: Any) -> Any:
        if self.has_made(value):
            return self._nodes[id(value)][1]
        if isinstance(value, Tensor):
            name = f"constant_{len(self._constants._buffers)}"
            self._constants.register_buffer(name, value.detach().clone())
            return self._graph.get_attr(name)
        if type(value) is int and value > 0 and not value % RECORDED_PAIRS:
            return self._graph.call_function(operator.mul, (self._count, value // RECORDED_PAIRS))
        return value

    def _note(self, result: object, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            node.meta["shape"] = result.shape
            self._nodes[id(result)] = result, node
        elif isinstance(result, list | tuple):
            for place, item in enumerate(result):
                self._note(item, self._graph.call_function(operator.getitem, (node, place)))
        else:
            raise UnsplitError("its decoder branches on a value")


def _without_side_effects(function: Any) -> Any:
    """A step that worked in place would change the rows that the engine keeps."""
    if not function._schema.is_mutable:
        return function
    name, _, overload = function.__name__.partition(".")
    plain = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), overload, None)
    if plain is None or plain._schema.is_mutable:
        raise UnsplitError(f"its decoder writes in place, with {name}")
    return plain
