"""GCN (Kipf and Welling, ICLR 2017) on a graph with one node type and one relation."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from rgat_bench.errors import InputError
from rgat_bench.graph.topology import Schema
from rgat_bench.models.base import Model, Recipe, Shape
from rgat_bench.network.description import NO_ACTIVATION, RELU, Aggregator, Network, Term, Update
from rgat_bench.sampling.subgraph import Subgraph


class Convolution(nn.Module):
    """Holds one layer's parameters, under the names of PyG's `GCNConv`."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.lin = nn.Linear(inputs, outputs, bias=False)
        self.bias = nn.Parameter(torch.zeros(outputs))
        nn.init.xavier_uniform_(self.lin.weight)


class GCN(Model):
    recipe = Recipe(
        hidden=16, fanouts=(4, 2), epochs=50, batch_size=16, learning_rate=0.01, weight_decay=0.0005
    )
    dropout = 0.5
    needs_self_loops = True

    def __init__(self, schema: Schema, shape: Shape) -> None:
        if (len(schema.widths), len(schema.relations)) != (1, 1):
            raise InputError("GCN needs a graph with one node type and one relation, as Cora is")
        super().__init__(schema, shape)
        widths = [shape.features, *[shape.hidden] * (shape.layers - 1), shape.classes]
        self._convolutions = [Convolution(*pair) for pair in pairwise(widths)]
        self.convs = nn.ModuleList(self._convolutions)

    def as_network(self) -> Network:
        (relation,) = self.schema.relations
        layers = []
        for convolution in self._convolutions:
            term = Term(Aggregator.NORMALISED, convolution.lin.weight, relation)
            slope = NO_ACTIVATION if convolution is self._convolutions[-1] else RELU
            layers.append({relation.target: Update([term], convolution.bias, slope)})
        return Network(layers)

    def forward(self, subgraph: Subgraph, features: dict[str, Tensor], seed_type: str) -> Tensor:
        """In training, GCN applies dropout to the features too."""
        rows = dropout(features[seed_type], self.dropout, self.training)
        return super().forward(subgraph, {seed_type: rows}, seed_type)
