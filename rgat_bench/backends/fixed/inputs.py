"""Gives the shapes of `PaddedRGAT`'s inputs for one budget, and fills them from a pack."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rgat_bench.backends.widths import widened
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.topology import Relation
from rgat_bench.models.base import Model
from rgat_bench.network.description import NO_ACTIVATION, Aggregator, Network, Term, relation_terms
from rgat_bench.sampling.bounds import Counts
from rgat_bench.sampling.subgraph import Subgraph

_WORDS_PER_SCORE = 4  # 32 bits each: the score, its exponential, its weight and a scatter's index


class PaddedInputs:
    def __init__(self, model: Model, limits: Counts) -> None:
        network = model.frozen_network()
        self._limits = limits
        self._types = list(model.schema.widths)
        self._seed_type = model.schema.seed_type
        self._width = max(model.schema.widths.values())
        self._depth = len(network.layers)
        self._network = network
        self._parameters = sum(parameter.numel() for parameter in model.parameters())
        self._convolutions: list[tuple[Relation, int]] = [
            (relation, hops)
            for hops, layer in network.with_hops()
            for relation in relation_terms(layer)
            if limits[relation, hops]
        ]
        self.output_shape = self._rows(self._seed_type, 0), model.shape.classes

    def inputs(self, dtype: torch.dtype) -> list[tuple[tuple[int, ...], torch.dtype]]:
        rows = [((self._rows(name, self._depth), self._width), dtype) for name in self._types]
        ends = [((self._limits[key],), torch.int32) for key in self._convolutions for _ in "uv"]
        return [*rows, *ends]

    def write(
        self, pack: Subgraph, features: dict[str, FeatureTable], inputs: list[Tensor]
    ) -> None:
        """Fills the inputs. Unused rows keep stale values, which only padding edges read."""
        tensors = iter(inputs)
        for name in self._types:
            ids = torch.from_numpy(pack.nodes[name])
            table = features[name]
            next(tensors)[: len(ids), : table.width] = table.read(ids, inputs[0].dtype)
        for relation, hops in self._convolutions:
            padding = (
                self._rows(relation.source, hops + 1) - 1,
                self._rows(relation.target, hops) - 1,
            )
            for ends, last_row in zip(pack.edge_index(relation, hops), padding, strict=True):
                values = next(tensors).numpy()
                values[: len(ends)] = ends
                values[len(ends) :] = last_row

    def plan(self) -> dict[str, Any]:
        """Describes `PaddedRGAT` in tensors and plain values, which any torch version can load."""
        network = self._network
        names = self._types
        layers = list[dict[str, Any]]()
        (attention_slope,) = _attention_slopes(network)
        for hops, layer in network.with_hops():
            live = [relation for relation, within in self._convolutions if within == hops]
            terms = relation_terms(layer)
            heads = layer[self._seed_type].heads
            layers.append(
                {
                    "rows": [self._rows(name, hops) for name in names],
                    "ends": [(names.index(r.source), names.index(r.target)) for r in live],
                    "weights": [self._folded(terms[r], heads, is_first=not layers) for r in live],
                    "biases": torch.stack([layer[name].bias for name in names]),
                    "attention_slope": attention_slope,
                    "activation_slope": layer[self._seed_type].slope,
                }
            )
        assert network.classifier
        return {
            "type_count": len(names),
            "seed_type": names.index(self._seed_type),
            "layers": layers,
            "weight": network.classifier.terms[0].weights,
            "bias": network.classifier.bias,
        }

    def device_bytes(self, dtype: torch.dtype) -> int:
        """Adds up the weights, the inputs, the outputs and the largest group of convolutions.

        PopTorch joins gathers and scatters of one shape into one operation. So a convolution's
        heads are live together, as are a layer's convolutions with equal numbers of edges.
        """
        update = self._network.layers[0][self._seed_type]
        first = self._depth - 1
        heads = update.heads
        hidden = len(update.bias)
        values = self._parameters + 2 * hidden * sum(self._rows(n, first) for n in self._types)
        values += int(np.prod(self.output_shape))
        groups: Counter[tuple[int, int]] = Counter()
        for relation, hops in self._convolutions:
            edges = self._limits[relation, hops]
            targets = self._rows(relation.target, hops)
            width = self._width if hops == first else hidden
            values += 2 * heads * width  # the folded attention vectors
            rows = edges + heads * (edges + targets)  # gathered, weighted and summed
            scores = _WORDS_PER_SCORE * heads * (edges + targets)
            groups[hops, edges] += rows * width * dtype.itemsize + 4 * scores
        inputs = sum(int(np.prod(size)) * kind.itemsize for size, kind in self.inputs(dtype))
        return values * dtype.itemsize + inputs + max(groups.values(), default=0)

    def _folded(self, term: Term, heads: int, is_first: bool) -> tuple[Tensor, ...]:
        """Returns the weights by head, and the vectors that score raw rows. Features are padded."""
        weights, *vectors = (
            (widened(values, self._width) if is_first else values).contiguous()
            for values in (term.weights, *term.score_vectors())
        )
        return weights.unflatten(0, (heads, -1)), *vectors

    def _rows(self, node_type: str, hops: int) -> int:
        return self._limits[node_type, hops] + 1  # and the padding node


def can_fold(network: Network) -> bool:
    """Says whether the network has R-GAT's form: attention of one size, then a linear layer."""
    sizes = {(u.heads, len(u.bias)) for layer in network.layers for u in layer.values()}
    classifier = network.classifier
    terms = [term for layer in network.layers for u in layer.values() for term in u.terms]
    return (
        {term.aggregator for term in terms} == {Aggregator.ATTENTION}
        and len(sizes) == 1
        and all(len({u.slope for u in layer.values()}) == 1 for layer in network.layers)
        and len(_attention_slopes(network)) == 1
        and classifier is not None
        and (len(classifier.terms), classifier.slope) == (1, NO_ACTIVATION)
    )


def _attention_slopes(network: Network) -> set[float]:
    terms = (term for layer in network.layers for term in relation_terms(layer).values())
    return {term.attention.slope for term in terms if term.attention}
