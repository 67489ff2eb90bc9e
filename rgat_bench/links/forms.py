"""Rearranges a decoder for ranking, so that as little as possible is left to do for each pair.

The steps that read only one node are done once for that node. What remains is often a dot product,
or one hidden layer of a perceptron. The operators' names suggest the form, its weights come from
running those steps on unit vectors, and it is used only if it gives the decoder's own scores.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from rgat_bench.host.compiled import kept_kernel
from rgat_bench.links.decoder import Decoder, operator_of

_Function = Callable[[Tensor], Tensor]
_MOVES = {
    *("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "select", "slice", "expand"),
    *("t", "transpose", "permute", "clone", "alias", "detach"),
}
_POLYNOMIAL = _MOVES | {
    *("cat", "stack", "split", "split_with_sizes", "unbind", "getitem", "sum", "mean", "neg"),
    *("add", "sub", "rsub", "mul", "div", "mm", "addmm", "bmm", "mv", "addmv", "_trilinear"),
    *("native_batch_norm", "_native_batch_norm_legit_no_training"),
}
_UNIT = 2.0**20  # beside so large an input, a bias leaves no rounding in the weights
_CHECKED_PAIRS, _CHECKED_SCALES, _TOLERANCE = 64, (0.1, 1.0, 100.0), 2e-5


class Side(NamedTuple):
    """Turns one node's row into what the scores of all its pairs need."""

    steps: _Function | None
    matrix: np.ndarray | None = None
    bias: np.ndarray | None = None

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        if self.steps:
            rows = self.steps(torch.from_numpy(rows)).float().numpy()
        if self.matrix is not None and self.bias is not None:
            rows = _linear(np.ascontiguousarray(rows), self.matrix, self.bias)
        return rows

    def width(self, row_width: int) -> int:
        return self(np.zeros((1, row_width), np.float32)).shape[1]


class VectorForm(NamedTuple):
    """A source becomes a vector and an offset, which is its last column. A target is a vector.

    The score is the offset plus their dot product, or else plus the weighted sum of the larger of
    each two values.
    """

    sources: Side
    targets: Side
    weights: np.ndarray | None
    has_sigmoid: bool

    def scores(self, sources: Tensor, targets: Tensor) -> Tensor:
        """Is the definition that the kernels follow, for one source beside each target."""
        vectors = sources[:, :-1]
        if self.weights is None:
            scores = (vectors * targets).sum(1) + sources[:, -1]
        else:
            scores = vectors.maximum(targets) @ torch.from_numpy(self.weights) + sources[:, -1]
        return scores.sigmoid() if self.has_sigmoid else scores


class GeneralForm(NamedTuple):
    sources: Side
    targets: Side
    scores: Callable[[Tensor, Tensor], Tensor]
    """Takes what the sides gave, with one source beside each target."""


Form = VectorForm | GeneralForm


@torch.inference_mode(False)
def ranking_form(decoder: Decoder) -> Form:
    """The decoder must have one output."""
    with suppress(RuntimeError):  # its values may not be plain rows of fp32
        for form in _Analysis(decoder).forms():
            if _gives_the_same(form, decoder):
                return form
    return GeneralForm(Side(None), Side(None), decoder)


class _Analysis:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        _, *self._given = (node for node in decoder.steps.graph.nodes if node.op == "placeholder")
        *steps, output = decoder.steps.graph.nodes
        (self._scores,) = output.all_input_nodes
        reads: dict[fx.Node, set[fx.Node]] = {}
        for node in steps:
            own = {node} if node in self._given else set()
            reads[node] = own.union(*(reads[each] for each in node.all_input_nodes))
        self._joint = [node for node in steps if len(reads[node]) == 2]
        read_jointly = dict.fromkeys(each for node in self._joint for each in node.all_input_nodes)
        self._ends = [[n for n in read_jointly if reads[n] == {side}] for side in self._given]
        """These are the last values that depend on the source alone, and on the target alone."""

    def forms(self) -> Iterator[Form]:
        """Yields the fastest first."""
        if not self._joint:
            return
        sides = [self._side(*each) for each in zip(self._given, self._ends, strict=True)]
        last = _before_moves(self._scores)
        has_sigmoid = operator_of(last) == "sigmoid"
        logit = last.all_input_nodes[0] if has_sigmoid else self._scores
        joint = self._joint[: self._joint.index(last)] if has_sigmoid else self._joint
        bends = [node for node in joint if operator_of(node) not in _POLYNOMIAL]
        if not bends:
            yield self._dot_product(sides, logit, has_sigmoid)
        elif self._is_all_that_follows(hidden := bends[0].all_input_nodes[0]):
            layer = self._first_layer(sides, hidden)
            if list(map(operator_of, bends)) == ["relu"]:
                yield self._perceptron(layer, bends[0], logit, has_sigmoid)
            rest = self._decoder.between([hidden], [self._scores])
            yield GeneralForm(*layer, lambda sources, targets: rest(sources + targets))
        whole = self._from_ends(self._scores)
        yield GeneralForm(
            sides[0], sides[1], lambda sources, targets: whole(torch.cat([sources, targets], 1))
        )

    def _side(self, given: fx.Node, ends: Sequence[fx.Node]) -> Side:
        is_whole_row = len(ends) == 1 and ends[0].meta["shape"] == given.meta["shape"]
        if is_whole_row and operator_of(ends[0]) == "slice":
            return Side(None)
        return Side(self._decoder.between([given], ends))

    def _from_ends(self, value: fx.Node) -> _Function:
        return self._decoder.between([*self._ends[0], *self._ends[1]], [value])

    def _is_all_that_follows(self, hidden: fx.Node) -> bool:
        """Says whether the scores read the two nodes only through this value."""
        if hidden not in self._joint:
            return False
        place = self._joint.index(hidden)
        earlier = {*self._joint[:place], *self._ends[0], *self._ends[1]}
        return not any(earlier & {*node.all_input_nodes} for node in self._joint[place + 1 :])

    def _dot_product(self, sides: Sequence[Side], logit: fx.Node, has_sigmoid: bool) -> VectorForm:
        """For one source, the score is linear in the target, so its gradient is the vector."""
        joint = self._from_ends(logit)

        @torch.enable_grad()
        def vector_and_offset(sources: Tensor) -> Tensor:
            targets = torch.zeros(len(sources), _width(self._ends[1]), requires_grad=True)
            offsets = joint(torch.cat([sources, targets], 1))
            return torch.cat([*torch.autograd.grad(offsets.sum(), targets), offsets.detach()], 1)

        matrix, bias = _affine(vector_and_offset, _width(self._ends[0]))
        return VectorForm(Side(sides[0].steps, matrix, bias), sides[1], None, has_sigmoid)

    def _first_layer(self, sides: Sequence[Side], hidden: fx.Node) -> tuple[Side, Side]:
        """A linear layer on the joined rows is the sum of one on each."""
        count = _width(self._ends[0])
        matrix, bias = _affine(self._from_ends(hidden), count + _width(self._ends[1]))
        return (
            Side(sides[0].steps, matrix[:count], bias),
            Side(sides[1].steps, matrix[count:], np.zeros_like(bias)),
        )

    def _perceptron(
        self, layer: tuple[Side, Side], relu: fx.Node, logit: fx.Node, has_sigmoid: bool
    ) -> VectorForm:
        """relu(a + b) is max(-a, b) + a, and the weighted sum of a is the source's offset."""
        weights, last_bias = _affine(self._decoder.between([relu], [logit]), _width([relu]))
        steps, matrix, bias = layer[0]
        assert matrix is not None
        assert bias is not None
        sources = Side(
            steps,
            np.hstack([-matrix, matrix @ weights]),
            np.hstack([-bias, bias @ weights + last_bias]),
        )
        return VectorForm(sources, layer[1], weights.ravel(), has_sigmoid)


@kept_kernel()
def _linear(rows: np.ndarray, matrix: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """BLAS may round equal rows differently, which would break their ties at random."""
    found = np.empty((len(rows), len(bias)), np.float32)
    for row in range(len(rows)):
        sums = found[row]
        sums[:] = bias
        for place, weights in enumerate(matrix):
            value = rows[row, place]
            for column in range(len(sums)):
                sums[column] += value * weights[column]
    return found


def _before_moves(node: fx.Node) -> fx.Node:
    while operator_of(node) in _MOVES and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    return node


def _width(values: Sequence[fx.Node]) -> int:
    return sum(node.meta["shape"][1:].numel() for node in values)


def _affine(function: _Function, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the matrix and the bias of a function that is taken to be affine."""
    found = function(torch.cat([torch.zeros(1, width), _UNIT * torch.eye(width)])).float().numpy()
    return (found[1:] - found[0]) / np.float32(_UNIT), found[0]


def _gives_the_same(form: Form, decoder: Decoder) -> bool:
    generator = torch.Generator().manual_seed(0)
    for scale in _CHECKED_SCALES:
        rows = [scale * torch.randn(_CHECKED_PAIRS, w, generator=generator) for w in decoder.widths]
        expected = decoder(*rows).ravel()
        sides = form.sources(rows[0].numpy()), form.targets(rows[1].numpy())
        found = form.scores(*map(torch.from_numpy, sides)).ravel().float()
        if isinstance(form, VectorForm) and form.has_sigmoid and scale > 1:
            continue  # the sigmoid would hide how large the logits are, and so their rounding
        if not (found - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            return False
    return True
