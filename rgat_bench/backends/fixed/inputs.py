"""The inputs of `PaddedRGAT` for one budget: their shapes, and how a pack fills them."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.topology import Graph, Relation
from rgat_bench.models.folded import fold
from rgat_bench.models.rgat import ACTIVATION_SLOPE, ATTENTION_SLOPE, RGAT
from rgat_bench.sampling.bounds import Counts
from rgat_bench.sampling.subgraph import Subgraph

_WORDS_A_SCORE = 4  # 32 bits each: the score, its power, its share and a scatter's index


class Layout:
    def __init__(self, model: RGAT, graph: Graph, seed_type: str, limits: Counts) -> None:
        self._model, self._graph, self._seed_type, self._limits = model, graph, seed_type, limits
        self._depth = depth = model.shape.layers
        self._convolutions: list[tuple[Relation, int]] = [
            (relation, hops)
            for hops in reversed(range(depth))
            for relation in graph.adjacency
            if limits[relation, hops]
        ]
        self.output_shape = self._rows(seed_type, 0), model.shape.classes

    def inputs(self, dtype: torch.dtype) -> list[tuple[tuple[int, ...], torch.dtype]]:
        width = self._model.shape.features
        rows = [((self._rows(name, self._depth), width), dtype) for name in self._graph.node_counts]
        ends = [((self._limits[key],), torch.int32) for key in self._convolutions for _ in "uv"]
        return [*rows, *ends]

    def write(
        self, pack: Subgraph, features: dict[str, FeatureTable], inputs: list[Tensor]
    ) -> None:
        """Rows beyond the pack's keep whatever they held; only padding edges read them."""
        tensors = iter(inputs)
        for name in self._graph.node_counts:
            ids = torch.from_numpy(pack.nodes[name])
            next(tensors)[: len(ids)] = features[name].read(ids, inputs[0].dtype)
        for relation, hops in self._convolutions:
            padding = (
                self._rows(relation.source, hops + 1) - 1,
                self._rows(relation.target, hops) - 1,
            )
            for ends, last_row in zip(pack.edge_index(relation, hops), padding, strict=True):
                values = next(tensors).numpy()
                values[: len(ends)], values[len(ends) :] = ends, last_row

    def plan(self) -> dict[str, Any]:
        """For `PaddedRGAT`: tensors and plain values, which any torch can load."""
        shape, names = self._model.shape, list(self._graph.node_counts)
        folded, layers = (
            fold(self._model, self._graph, shape.features, shape.hidden // shape.heads),
            [],
        )
        for hops, layer in zip(reversed(range(self._depth)), folded.layers, strict=True):
            live = [relation for relation, within in self._convolutions if within == hops]
            layers.append(
                {
                    "rows": [self._rows(name, hops) for name in names],
                    "ends": [(names.index(r.source), names.index(r.target)) for r in live],
                    "weights": [tuple(layer.relations[relation][:3]) for relation in live],
                    "biases": torch.stack([layer.biases[name] for name in names]),
                }
            )
        return {
            "type_count": len(names),
            "seed_type": names.index(self._seed_type),
            "attention_slope": ATTENTION_SLOPE,
            "activation_slope": ACTIVATION_SLOPE,
            "layers": layers,
            "weight": folded.classifier,
            "bias": folded.classifier_bias,
        }

    def device_bytes(self, dtype: torch.dtype) -> int:
        """Adds up the weights, the inputs, the outputs and the largest group of convolutions.

        PopTorch joins gathers and scatters of one shape into one operation. So a convolution's
        heads are live together, as are a layer's convolutions with equal numbers of edges.
        """
        shape, first = self._model.shape, self._depth - 1
        values = sum(parameter.numel() for parameter in self._model.parameters())
        values += (
            2 * shape.hidden * sum(self._rows(name, first) for name in self._graph.node_counts)
        )
        values += int(np.prod(self.output_shape))
        groups: Counter[tuple[int, int]] = Counter()
        for relation, hops in self._convolutions:
            edges, targets = self._limits[relation, hops], self._rows(relation.target, hops)
            width = shape.features if hops == first else shape.hidden
            values += 2 * shape.heads * width  # the folded attention vectors
            rows = edges + shape.heads * (edges + targets)  # gathered, weighted and summed
            scores = _WORDS_A_SCORE * shape.heads * (edges + targets)
            groups[hops, edges] += rows * width * dtype.itemsize + 4 * scores
        inputs = sum(int(np.prod(size)) * kind.itemsize for size, kind in self.inputs(dtype))
        return values * dtype.itemsize + inputs + max(groups.values(), default=0)

    def _rows(self, node_type: str, hops: int) -> int:
        return self._limits[node_type, hops] + 1  # and the padding node
