"""Holds a decoder as a graph of torch's operators, which runs without the user's module."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

_MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_trilinear", "convolution"}


class Decoder:
    def __init__(self, steps: fx.GraphModule, widths: tuple[int, int]) -> None:
        """`steps` takes the number of pairs, the sources' rows and the targets' rows."""
        self.steps = steps
        self.widths = widths
        """These are the widths of a source's row and of a target's."""
        self.outputs = self(torch.zeros(2, widths[0]), torch.zeros(2, widths[1])).shape[1]
        self.multiplies_matrices = any(
            operator_of(n) in _MATRIX_PRODUCTS for n in steps.graph.nodes
        )

    def __call__(self, sources: Tensor, targets: Tensor) -> Tensor:
        """Returns a row of fp32 outputs for each pair."""
        return self.steps.forward(len(sources), sources, targets).reshape(len(sources), -1).float()

    def is_the_same_as(self, other: "Decoder") -> bool:
        constants = zip(self.steps.buffers(), other.steps.buffers(), strict=True)
        return self.steps.code == other.steps.code and all(a.equal(b) for a, b in constants)

    def between(
        self, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]
    ) -> Callable[..., Tensor]:
        """Returns the steps from some values to others. Each group is joined in one row a pair."""
        graph = fx.Graph()
        count = next(iter(self.steps.graph.nodes))
        copies = {node: graph.placeholder(node.name) for node in (count, *inputs)}

        def copy_of(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copy_of)
            return copies[node]

        graph.output([copy_of(node) for node in outputs])
        part = fx.GraphModule(self.steps, graph)
        shapes = [node.meta["shape"][1:] for node in inputs]
        widths = [shape.numel() for shape in shapes]

        def run(rows: Tensor) -> Tensor:
            pieces = zip(rows.split(widths, 1), shapes, strict=True)
            given = (piece.reshape(-1, *shape).contiguous() for piece, shape in pieces)
            found = [each.reshape(len(rows), -1) for each in part.forward(len(rows), *given)]
            return torch.cat(found, 1) if found[1:] else found[0]

        return run


def operator_of(node: fx.Node) -> str:
    """Gives the name without its overload, such as `addmm`."""
    return getattr(node.target, "__name__", "").partition(".")[0]
