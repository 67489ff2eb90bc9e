"""Graphs and stock PyG modules, as a user would bring them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import yaml
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.data import Data, HeteroData

from rgat_bench import Predictor
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.engine.loading import load_store, workload_for
from rgat_bench.engine.resolve import resolve
from rgat_bench.engine.settings import EngineSettings

RELATIONS = [
    ("user", "follows", "user"),
    ("item", "to", "user"),
    ("user", "to", "item"),
    ("shop", "sells", "item"),
    ("item", "sold_by", "shop"),
]
CLASSES = 5
SUBGRAPH, WHOLE_GRAPH = "subgraph", "whole graph"


def _edges(sources, targets, count):
    """Has hubs, nodes without edges, repeated edges and, within one type, self-loops."""
    edges = torch.stack(
        [torch.randint(sources, [count]), (targets * torch.rand(count) ** 2).long()]
    )
    return torch.cat([edges, torch.tensor([[0, 3, 3], [0, 3, 3]])], dim=1)


def random_edges(sources, targets, count):
    return (torch.rand(2, count) * torch.tensor([[sources], [targets]])).long()


def _label(nodes):
    count = len(nodes.x)
    nodes.y = nodes.x[:, :CLASSES].argmax(1)
    thirds = torch.arange(count) % 3
    nodes.train_mask, nodes.val_mask, nodes.test_mask = (thirds == part for part in range(3))


def plain_graph(seed=0, nodes=150, width=12):
    torch.manual_seed(seed)
    data = Data(torch.randn(nodes, width), _edges(nodes, nodes, 3 * nodes))
    _label(data)
    return data


def awkward_graph(seed=0, nodes=300, width=12):
    """Is directed and sparse, with a hub and isolated nodes. Each target's edges are shuffled."""
    data = plain_graph(seed, nodes, width)
    sources, targets = torch.randint(10, nodes - 10, (2, 3 * nodes // 2))
    targets[:25], sources[25:28] = 20, targets[25:28]
    targets[-2], targets[-1] = 0, nodes - 1  # PyG's own median fails if either has no edge
    data.edge_index = torch.stack([sources, targets])[:, targets.argsort(stable=True)]
    return data


def typed_graph(seed=0):
    torch.manual_seed(seed)
    data = HeteroData()
    for name, size in {"user": (120, 12), "item": (70, 21), "shop": (9, 3)}.items():
        data[name].x = torch.randn(size)
    for source, name, target in RELATIONS:
        counts = len(data[source].x), len(data[target].x)
        data[source, name, target].edge_index = _edges(*counts, 2 * counts[1])
    _label(data["user"])
    return data


def write_graphbolt(data, edge_format):
    """Writes the graph as a GraphBolt `OnDiskDataset`, and returns its folder."""
    (folder := Path("graphbolt")).mkdir()
    types = getattr(data, "node_types", [None])

    def array(name, values, file):
        np.save(folder / f"{file}.npy", values.numpy())
        return {"name": name, "format": "numpy", "path": f"{file}.npy"}

    graph, features = {"nodes": [], "edges": []}, []
    for name, nodes in zip(types, data.node_stores, strict=True):
        typed = {"type": name} if name else {}
        graph["nodes"].append({"num": nodes.num_nodes, **typed})
        if "x" in nodes:
            features.append({"domain": "node", "type": name, **array("feat", nodes.x, f"x-{name}")})
    for number, edges in enumerate(data.edge_stores):
        path = array("", edges.edge_index, f"edges-{number}")["path"]
        if edge_format == "csv":
            np.savetxt(folder / (path := f"edges-{number}.csv"), edges.edge_index.T, "%d", ",")
        typed = {"type": ":".join(data.edge_types[number])} if types[0] else {}
        graph["edges"].append({"format": edge_format, "path": path, **typed})
    task, seeds = {"name": "classify", "num_classes": CLASSES}, data.node_stores[0]
    for split, mask in {"train": "train", "validation": "val", "test": "test"}.items():
        ids = seeds[f"{mask}_mask"].nonzero()[:, 0]
        arrays = [array("seeds", ids, split), array("labels", seeds.y[ids], f"{split}-labels")]
        task[f"{split}_set"] = [{"type": types[0], "data": arrays}]
    metadata = {"dataset_name": "mine", "graph": graph, "feature_data": features, "tasks": [task]}
    (folder / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    return folder


def whole_graph_output(module, data):
    """Is the independent answer: PyG's own forward pass over the whole graph."""
    with torch.no_grad():
        if isinstance(data, Data):
            return module(data.x, data.edge_index)
        output = module(data.x_dict, data.edge_index_dict)
        return output["user"] if isinstance(output, dict) else output


def assert_own_answer(module, data, plan=None, **options):
    """Asks for an isolated node, a few and all. Returns the Predictor, which is closed by then."""
    expected = whole_graph_output(module.eval(), data)
    with Predictor(dataset=data, model=module, **{"device": "cpu"} | options) as predictor:
        for ids in [5], [20, 3, 47, 20, 119], range(len(expected)):
            bound = 1e-4 * float(expected.abs().max())
            assert_close(predictor.predict(ids), expected[ids].float(), rtol=0, atol=bound)
    assert predictor.plan == (plan or predictor.plan), predictor.plan_reason
    return predictor


@torch.no_grad()
def own_output(module, *arguments):
    module.eval()
    output = module(*arguments)
    return output["user"] if isinstance(output, dict) else output


def assert_gives(expected, share=1e-4, **options):
    """Asks for all nodes, and for each of the first alone. Returns the closed Predictor."""
    expected = expected.float().reshape(len(expected), -1)
    bound = share * float(expected.abs().max())
    with Predictor(**{"device": "cpu"} | options) as predictor:
        alone = torch.cat([predictor.predict([node]) for node in range(min(32, len(expected)))])
        assert_close(alone, expected[: len(alone)], rtol=0, atol=bound)
        assert_close(predictor.predict(), expected, rtol=0, atol=bound)
    return predictor


def as_if_trained(module, data):
    """Fills in lazy layers, and moves biases, norms and their statistics off their defaults."""
    whole_graph_output(module.train(), data)
    for parameter in module.parameters():
        if not nn.parameter.is_lazy(parameter) and parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return module.eval()


def sage(width=12, **options):
    """Is also a factory for --model-name."""
    return pyg.GraphSAGE(width, 16, 2, CLASSES, **options)


class Around(nn.Module):
    """Runs a network between two functions."""

    def __init__(self, network, before=None, after=None):
        super().__init__()
        self.before, self.network, self.after = (
            before or nn.Identity(),
            network,
            after or nn.Identity(),
        )

    def forward(self, x, edge_index):
        return self.after(self.network(self.before(x), edge_index))


def hashed_ids():
    """Returns a module and a graph of integers that fp32 cannot hold."""
    data = plain_graph()
    data.x = torch.randint(2**40, (150, 2))
    buckets = nn.Sequential(Function(lambda x: x % 97), nn.Embedding(97, 6), nn.Flatten())
    return Around(sage(), buckets), data


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def typed_sage(data):
    return as_if_trained(pyg.to_hetero(sage(-1), data.metadata()), data)


ACTIVATIONS = [
    *(nn.Identity, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.PReLU),
    *(nn.SELU, nn.CELU, nn.ReLU6, nn.Hardtanh),
    lambda: nn.ReLU(inplace=True),
    lambda: nn.GELU("tanh"),
]
NORMS = [
    *(nn.Identity, nn.BatchNorm1d, nn.LayerNorm, pyg.BatchNorm),
    lambda width: pyg.LayerNorm(width, mode="node"),
    lambda width: nn.LayerNorm(width, elementwise_affine=False),
]
_OPTIONS = {
    pyg.SAGEConv: ("normalize", "root_weight", "bias"),
    pyg.GraphConv: ("bias",),
    pyg.GCNConv: ("improved", "cached", "add_self_loops", "bias"),
    pyg.GATConv: ("concat", "add_self_loops", "bias"),
}


@dataclass
class Layer:
    kind: type
    options: dict
    activation: object
    norm: object
    skip: str | None

    def convolution(self, width, is_bipartite):
        """Between two types, PyG's layers can neither add self-loops nor count degrees."""
        kind, options = self.kind, dict(self.options)
        if is_bipartite and kind is pyg.GCNConv:
            kind, options = pyg.GraphConv, {}
        if is_bipartite and kind is pyg.GATConv:
            options["add_self_loops"] = False
        outputs = width // options["heads"] if options.get("concat") else width
        return kind((-1, -1) if is_bipartite else -1, outputs, **options)


class Block(nn.Module):
    """Holds all of a layer but its convolution."""

    def __init__(self, layer, width):
        super().__init__()
        self.skip, self.norm, self.activation = layer.skip, layer.norm(width), layer.activation()
        self.dropout = nn.Dropout(0.4)
        if layer.skip:
            self.linear = pyg.Linear(-1, width)

    def forward(self, before, messages):
        if self.skip == "before":
            messages = messages + self.linear(before)
        after = self.dropout(self.activation(self.norm(messages)))
        if self.skip == "after":
            return after + self.linear(before)
        return torch.cat([after, self.linear(before)], dim=-1) if self.skip == "concat" else after


class Stacked(nn.Module):
    def __init__(self, layers, width, head, is_bipartite):
        super().__init__()
        self.convs = nn.ModuleList(layer.convolution(width, is_bipartite) for layer in layers)
        self.blocks = nn.ModuleList(Block(layer, width) for layer in layers)
        self.head, self.classifier = head, pyg.Linear(-1, CLASSES)

    def forward(self, x, edge_index):
        for conv, block in zip(self.convs, self.blocks, strict=True):
            x = block(x, conv(x, edge_index))
        x = self.classifier(x) if self.head else x
        return functional.log_softmax(x, dim=1) if self.head == "log_softmax" else x


class ByRelation(nn.Module):
    def __init__(self, layers, width, aggr):
        super().__init__()
        self.convs = nn.ModuleList(
            pyg.HeteroConv({r: layer.convolution(width, r[0] != r[2]) for r in RELATIONS}, aggr)
            for layer in layers
        )
        self.blocks = nn.ModuleList(
            nn.ModuleDict({r[2]: Block(layer, width) for r in RELATIONS}) for layer in layers
        )
        self.classifier = pyg.Linear(-1, CLASSES)

    def forward(self, x, edge_index):
        for conv, blocks in zip(self.convs, self.blocks, strict=True):
            x = {name: blocks[name](x[name], rows) for name, rows in conv(x, edge_index).items()}
        return self.classifier(x["user"])


@st.composite
def layers(draw, is_supported):
    kind = draw(st.sampled_from(list(_OPTIONS)))
    options = {name: draw(st.booleans()) for name in _OPTIONS[kind]}
    activation, norm = draw(st.sampled_from(ACTIVATIONS)), draw(st.sampled_from(NORMS))
    if kind is pyg.GATConv:
        options |= {"heads": draw(st.sampled_from([1, 2, 3, 6]))}
        options |= {"negative_slope": draw(st.sampled_from([0.2, 0.0, 1.5])), "dropout": 0.3}
    elif kind is pyg.GCNConv:
        options["normalize"] = options["add_self_loops"] or draw(st.booleans())
    else:
        options["aggr"] = draw(
            st.sampled_from(["mean", "sum", "max"] if is_supported else ["min", "mean"])
        )
    if not is_supported and options.get("aggr") != "min":
        activation = draw(st.sampled_from([nn.Softplus, nn.Mish, nn.Hardswish]))
    skip = draw(st.sampled_from([None, None, "before", "after", "concat"]))
    return Layer(kind, options, activation, norm, skip)


@st.composite
def modules(draw, is_supported=True):
    """Returns a module and its graph. An unsupported module has one layer that `fused` lacks."""
    form, seed = (
        draw(st.sampled_from(["plain", "to_hetero", "HeteroConv"])),
        draw(st.integers(0, 99)),
    )
    drawn = [*draw(st.lists(layers(True), max_size=2)), draw(layers(is_supported))]
    width, aggr = draw(st.sampled_from([6, 18, 48, 132])), draw(st.sampled_from(["sum", "mean"]))
    head = draw(st.sampled_from([None, "linear", "log_softmax"]))
    data = plain_graph(seed) if form == "plain" else typed_graph(seed)
    if form == "HeteroConv":
        module = ByRelation(drawn, width, aggr)
    else:
        module = Stacked(drawn, width, head, is_bipartite=form == "to_hetero")
        module = pyg.to_hetero(module, data.metadata(), aggr) if form == "to_hetero" else module
    return as_if_trained(module, data), data


def backend_of(predictor):
    return predictor._engine.backend_for().backend


def workload_of(module, data, **options):
    choices = resolve(
        EngineSettings.of({"dataset": data, "model": module, "device": "cpu"} | options)
    )
    store = load_store(choices)
    return workload_for(choices, store, store.current, Stopwatch())


class Shuffles(nn.Module):
    """Slices, repeats, reorders and joins columns, before and after it passes messages."""

    def __init__(self):
        super().__init__()
        self.first, self.second = pyg.SAGEConv(70, 40), pyg.SimpleConv("max")

    def forward(self, x, edge_index):
        hidden = self.first(x, edge_index).relu()
        joined = torch.cat([x[:, 66:], hidden[:, 3:38], -2 * x[:, [9, 1, 1, 69]]], 1).tanh()
        return torch.cat([self.second(joined, edge_index), x[:, :65]], 1)
