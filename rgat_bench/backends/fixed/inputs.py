"""Gives the shapes of `PaddedRGAT`'s inputs for one budget, and fills them from a pack."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.topology import Relation
from rgat_bench.models.base import Model
from rgat_bench.models.folded import fold
from rgat_bench.models.layers import relation_terms
from rgat_bench.sampling.bounds import Counts
from rgat_bench.sampling.subgraph import Subgraph

_WORDS_PER_SCORE = 4  # 32 bits each: the score, its exponential, its weight and a scatter's index


class PaddedInputs:
    def __init__(self, model: Model, limits: Counts) -> None:
        network, self._limits = model.frozen_network(), limits
        self._types, self._seed_type = list(model.schema.widths), model.schema.seed_type
        self._width, self._depth = max(model.schema.widths.values()), len(network.layers)
        self._folded = fold(network, self._width)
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
            ids, table = torch.from_numpy(pack.nodes[name]), features[name]
            next(tensors)[: len(ids), : table.width] = table.read(ids, inputs[0].dtype)
        for relation, hops in self._convolutions:
            padding = (
                self._rows(relation.source, hops + 1) - 1,
                self._rows(relation.target, hops) - 1,
            )
            for ends, last_row in zip(pack.edge_index(relation, hops), padding, strict=True):
                values = next(tensors).numpy()
                values[: len(ends)], values[len(ends) :] = ends, last_row

    def plan(self) -> dict[str, Any]:
        """Describes `PaddedRGAT` in tensors and plain values, which any torch version can load."""
        folded, names, layers = self._folded, self._types, []
        for hops, layer in zip(reversed(range(self._depth)), folded.layers, strict=True):
            live = [relation for relation, within in self._convolutions if within == hops]
            layers.append(
                {
                    "rows": [self._rows(name, hops) for name in names],
                    "ends": [(names.index(r.source), names.index(r.target)) for r in live],
                    "weights": [tuple(layer.relations[relation]) for relation in live],
                    "biases": torch.stack([layer.biases[name] for name in names]),
                    "attention_slope": layer.attention_slope,
                    "activation_slope": layer.activation_slope,
                }
            )
        return {
            "type_count": len(names),
            "seed_type": names.index(self._seed_type),
            "layers": layers,
            "weight": folded.classifier,
            "bias": folded.classifier_bias,
        }

    def device_bytes(self, dtype: torch.dtype) -> int:
        """Adds up the weights, the inputs, the outputs and the largest group of convolutions.

        PopTorch joins gathers and scatters of one shape into one operation. So a convolution's
        heads are live together, as are a layer's convolutions with equal numbers of edges.
        """
        heads, hidden, first = self._folded.heads, self._folded.hidden, self._depth - 1
        values = self._parameters + 2 * hidden * sum(self._rows(n, first) for n in self._types)
        values += int(np.prod(self.output_shape))
        groups: Counter[tuple[int, int]] = Counter()
        for relation, hops in self._convolutions:
            edges, targets = self._limits[relation, hops], self._rows(relation.target, hops)
            width = self._width if hops == first else hidden
            values += 2 * heads * width  # the folded attention vectors
            rows = edges + heads * (edges + targets)  # gathered, weighted and summed
            scores = _WORDS_PER_SCORE * heads * (edges + targets)
            groups[hops, edges] += rows * width * dtype.itemsize + 4 * scores
        inputs = sum(int(np.prod(size)) * kind.itemsize for size, kind in self.inputs(dtype))
        return values * dtype.itemsize + inputs + max(groups.values(), default=0)

    def _rows(self, node_type: str, hops: int) -> int:
        return self._limits[node_type, hops] + 1  # and the padding node
