"""GraphSAGE (Hamilton, Ying and Leskovec, NeurIPS 2017) on a graph of any number of types.

A node's output is the ReLU of a projection of its own row plus, for each relation, a projection of
the mean of its neighbours' rows. A linear layer then gives the logits.
"""

from torch import nn

from rgat_bench.graph.topology import Schema
from rgat_bench.models.base import Model, Recipe, Shape, module_key
from rgat_bench.network.description import RELU, Aggregator, Network, Term, Update


class GraphSAGE(Model):
    recipe = Recipe(hidden=256, fanouts=(15, 10), epochs=20, batch_size=128, learning_rate=0.003)
    dropout = 0.5

    def __init__(self, schema: Schema, shape: Shape) -> None:
        super().__init__(schema, shape)
        self.roots = nn.ModuleDict()
        self.neighbours = nn.ModuleDict()
        for layer in range(shape.layers):
            widths = self.input_widths(layer)
            for node_type, width in widths.items():
                self.roots[f"{layer}/{module_key(node_type)}"] = nn.Linear(width, shape.hidden)
            for relation, key in self.relation_keys.items():
                mean = nn.Linear(widths[relation.source], shape.hidden, bias=False)
                self.neighbours[f"{layer}/{key}"] = mean
        self.linear = nn.Linear(shape.hidden, shape.classes)

    def as_network(self) -> Network:
        layers = [
            {node_type: self._update(layer, node_type) for node_type in self.schema.widths}
            for layer in range(self.shape.layers)
        ]
        return Network(layers, Update([Term(Aggregator.OWN, self.linear.weight)], self.linear.bias))

    def _update(self, layer: int, node_type: str) -> Update:
        root = self.roots.get_parameter(f"{layer}/{module_key(node_type)}.weight")
        bias = self.roots.get_parameter(f"{layer}/{module_key(node_type)}.bias")
        means = [
            Term(Aggregator.MEAN, self.neighbours.get_parameter(f"{layer}/{key}.weight"), relation)
            for relation, key in self.relation_keys.items()
            if relation.target == node_type
        ]
        return Update([Term(Aggregator.OWN, root), *means], bias, slope=RELU)
