"""The models by name."""

import torch

from rgat_bench.errors import InputError
from rgat_bench.graph.topology import Graph
from rgat_bench.models.gcn import GCN
from rgat_bench.models.rgat import RGAT, Shape

Model = RGAT | GCN


def name_of(model: Model) -> str:
    return type(model).__name__.lower()


def random_model(name: str, graph: Graph, shape: Shape, seed: int) -> Model:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = GCN(shape) if name == "gcn" else RGAT([r.name for r in graph.adjacency], shape)
    check_relations(model, graph, "the model")
    return model.eval()


def check_relations(model: Model, graph: Graph, origin: object) -> None:
    if isinstance(model, GCN):
        if (len(graph.node_counts), len(graph.adjacency)) != (1, 1):
            raise InputError("GCN needs a graph with one node type and one relation, as Cora is")
    elif odd := sorted({relation.name for relation in graph.adjacency} ^ {*model.relation_names}):
        raise InputError(f"{origin} and the dataset differ in the relations {', '.join(odd)}")
