"""Random workloads, and answers worked out the slow way, sharing no code with the backends."""

import os
import sys
import time
from collections import namedtuple
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import strategies as st

from rgat_bench import Workload
from rgat_bench.backends.declarations import Declaration
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.topology import Graph, Relation, Schema, compress
from rgat_bench.models.base import Model, Shape, random_model
from rgat_bench.models.registry import find_model
from rgat_bench.network.description import Aggregator, Attention, Network, Term, Update
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.tuned import TuneResult
from rgat_bench.sampling.registry import find_sampler
from rgat_bench.sampling.sampler import NeighbourSampler

ROOT = Path(__file__).parents[1]
PROGRAM = [sys.executable, str(ROOT / "main.py")]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
"""The GPU's kernels run here. On the CPU, Triton's interpreter runs them."""

Case = namedtuple("Case", "workload seeds")


def random_graph(rng, counts, edge_counts, shared_name=None):
    """`edge_counts` is by (source type, target type). Each pair's first may share a name."""
    adjacency = {}
    for number, ((source, target), edges) in enumerate(edge_counts):
        # Targets are skewed, so that some exceed any fan-out and others are isolated.
        targets = (counts[target] * rng.random(edges) ** 2).astype(int)
        ends = rng.integers(counts[source], size=edges), targets
        relation = Relation(source, shared_name, target)
        if not shared_name or relation in adjacency:
            relation = Relation(source, f"r{number}", target)
        adjacency[relation] = compress([ends], counts[target])
    return Graph(counts, adjacency)


def model_for(graph, shape, name="rgat", seed=0, widths=None):
    """The graph's first type is the seed type. `widths` overrides the shape's, for other types."""
    widths = dict.fromkeys(graph.node_counts, shape.features) | (widths or {})
    schema = Schema(widths, tuple(graph.adjacency), next(iter(widths)))
    return random_model(find_model(name), schema, shape, seed)


def checked_backend(name, workload):
    """Makes a backend as a run does, after checking the request against its capabilities."""
    declared = Declaration.of(name)
    declared.check(workload)
    return declared.factory(workload)


def rules_of(options, user_conf, audit_conf, sample_count):
    from rgat_bench.harness.rules import Rules  # `make test-arm` has no LoadGen

    run = RunSettings.of(options)
    confs = {"user_conf": user_conf, "audit_conf": audit_conf, "is_demo": run.is_demo}
    return Rules(
        model_name="rgat", load=run.load, mode=run.mode, sample_count=sample_count, **confs
    )


def random_workload(rng, sampler, shape, model_name="rgat", widths=None, **settings):
    model = model_for(sampler.graph, shape, model_name, int(rng.integers(2**31)), widths)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data = torch.from_numpy(rng.standard_normal(parameter.shape, np.float32))
    features = {
        name: FeatureTable.over(rng.standard_normal((count, model.schema.widths[name]), np.float32))
        for name, count in sampler.graph.node_counts.items()
    }
    return Workload(sampler=sampler, features=features, model=model, **settings)


@st.composite
def cases(draw):
    """Empty relations, isolated nodes, repeated seeds and edges, shared names, and any widths."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    counts = {name: draw(st.integers(1, 24)) for name in "abc"[: draw(st.integers(1, 3))]}
    ends = st.tuples(st.sampled_from(list(counts)), st.sampled_from(list(counts)))
    others = draw(st.lists(st.tuples(ends, st.sampled_from([0, 3, 40, 90])), max_size=4))
    shared_name = draw(st.sampled_from([None, "to"]))
    graph = random_graph(rng, counts, [((list(counts)[-1], "a"), 50), *others], shared_name)
    fanouts = tuple(draw(st.lists(st.integers(1, 6), min_size=1, max_size=3)))
    sampler = NeighbourSampler(graph, "a", fanouts, draw(st.booleans()), draw(st.integers(0, 99)))
    heads = draw(st.integers(1, 6))
    hidden = heads * draw(st.sampled_from([1, 5, 16, 24, 70, 130]))
    shape = Shape(draw(st.integers(1, 150)), draw(st.integers(2, 9)), hidden, heads, len(fanouts))
    seeds = rng.integers(counts["a"], size=draw(st.integers(1, 8)))
    threads = draw(st.integers(1, min(2, torch.get_num_threads())))
    widths = {name: draw(st.just(shape.features) | st.integers(1, 150)) for name in [*counts][1:]}
    settings = {"widths": widths, "max_batchsize": 8, "threads": threads}
    return Case(random_workload(rng, sampler, shape, **settings), seeds)


def expected_logits(workload, seeds):
    """R-GAT's equations in float64, one node at a time, on the CPU sampler's subgraph."""
    subgraph = workload.sampler.sample(seeds)
    shape = workload.model.shape
    state = {key: tensor.double().numpy() for key, tensor in workload.model.state_dict().items()}
    h = {name: workload.features[name].rows.numpy()[ids] for name, ids in subgraph.nodes.items()}
    for layer in range(shape.layers):
        hops = shape.layers - 1 - layer
        out = {name: np.zeros((n[hops], shape.hidden)) for name, n in subgraph.reached.items()}
        for relation, (offsets, sources) in subgraph.edges.items():
            (source, _, target), name = relation, workload.model.relation_keys[relation]
            w, left, right, bias = (
                state[f"layers.{layer}.mods.{name}.{part}"]
                for part in ("fc.weight", "attn_l", "attn_r", "bias")
            )
            w_target = state.get(f"layers.{layer}.mods.{name}.fc_target.weight", w)
            out[target] += bias
            for v in range(len(out[target])):
                if len(heard := sources[offsets[v] : offsets[v + 1]]):
                    z_u = (h[source][heard] @ w.T).reshape(len(heard), shape.heads, -1)
                    z_v = (w_target @ h[target][v]).reshape(shape.heads, -1)
                    scores = (z_u * left).sum(-1) + (z_v * right).sum(-1)
                    scores = np.where(scores > 0, scores, 0.2 * scores)
                    powers = np.exp(scores - scores.max(0))
                    out[target][v] += ((powers / powers.sum(0))[..., None] * z_u).sum(0).ravel()
        h = {name: np.where(x > 0, x, 0.01 * x) if hops else x for name, x in out.items()}
    return h[workload.sampler.seed_type] @ state["linear.weight"].T + state["linear.bias"]


def logits_of(backend, seeds):
    return torch.as_tensor(backend.predict(np.asarray(seeds))).float().cpu().numpy()


def medium_case(shape=None, disjoint=False, **settings):
    """Two node types, with degrees both above and below the fan-outs."""
    rng = np.random.default_rng(0)
    edges = [(("a", "a"), 900), (("b", "a"), 500), (("a", "b"), 500), (("b", "a"), 20)]
    sampler = NeighbourSampler(
        random_graph(rng, {"a": 300, "b": 900}, edges), "a", (4, 2), disjoint
    )
    shape = shape or Shape(96, 7, 64, 4, 2)
    workload = random_workload(rng, sampler, shape, **{"max_batchsize": 8} | settings)
    return Case(workload, rng.integers(100, size=workload.max_batchsize))


def large_case(edges_a_node, **settings):
    """Rows that far outweigh a batch's buffers: 20 MB in fp32."""
    rng = np.random.default_rng(2)
    ends = [("a", "a"), ("b", "a"), ("a", "b")]
    graph = random_graph(
        rng, {"a": 20_000, "b": 20_000}, [(e, edges_a_node * 20_000) for e in ends]
    )
    sampler = NeighbourSampler(graph, "a", (3, 2), disjoint=True)
    settings = {"max_batchsize": 8, "device": DEVICE} | settings
    return random_workload(rng, sampler, Shape(128, 5, 32, 2, 2), **settings), np.arange(8) * 2_000


class Mixed(Model):
    """Has every aggregator, a width for each type, and heads in a last layer with no classifier."""

    def as_network(self):
        generator, widths, layers = torch.Generator().manual_seed(0), self.schema.widths, []

        def random(*shape):
            return torch.randn(shape, generator=generator) / shape[-1] ** 0.5

        kinds = Aggregator.NORMALISED, Aggregator.ATTENTION, Aggregator.MEAN, Aggregator.SUM
        for sizes, slope in (({"a": 40, "b": 70}, 0.3), ({"a": 6, "b": 2}, 1.0)):
            layer = {
                n: Update([Term(Aggregator.OWN, random(size, widths[n]))], random(size), slope, 2)
                for n, size in sizes.items()
            }
            for relation, kind in zip(self.schema.relations, kinds, strict=True):
                size, attention = sizes[relation.target], None
                if kind == Aggregator.ATTENTION:
                    vectors = random(2, size // 2), random(2, size // 2)
                    attention = Attention(*vectors, 0.1, random(size, widths[relation.target]))
                term = Term(kind, random(size, widths[relation.source]), relation, attention)
                layer[relation.target].terms.append(term)
            layers.append(layer)
            widths = sizes
        return Network(layers)


def mixed_case(**settings):
    workload, seeds = medium_case(**settings)
    model = Mixed(workload.model.schema, Shape(96, 6, 40, 2, 2)).eval()
    return Case(replace(workload, model=model), seeds)


@torch.no_grad()
def plain_logits(workload, seeds):
    """Any model's own forward pass, which the models' tests check against PyG."""
    subgraph = workload.sampler.sample(seeds)
    rows = {name: workload.features[name].rows[ids] for name, ids in subgraph.nodes.items()}
    return workload.model(subgraph, rows, workload.sampler.seed_type).numpy()


def assert_same_dataset(dataset, other):
    assert dataset.graph.node_counts == other.graph.node_counts
    assert list(dataset.graph.adjacency) == list(other.graph.adjacency)
    for relation, (offsets, sources) in other.graph.adjacency.items():
        assert np.array_equal(dataset.graph.adjacency[relation].offsets, offsets)
        assert np.array_equal(dataset.graph.adjacency[relation].sources, sources)
    for name, table in other.features.items():
        assert dataset.features[name].rows.dtype == table.rows.dtype
        assert torch.equal(dataset.features[name].decoded(), table.decoded())
    assert np.array_equal(dataset.task.labels, other.task.labels)
    assert np.array_equal(dataset.task.query_nodes, other.task.query_nodes)


def sparse_file(file, size):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()
    os.truncate(file, size)


def with_sampler(workload, name, **changes):
    sampler = replace(workload.sampler, **changes)
    return replace(
        workload,
        sampler=find_sampler(name)(*(getattr(sampler, f.name) for f in fields(sampler) if f.init)),
    )


def hung_processes(program, count):
    """Waits until so many of its processes are in a batch of `plugins.Hangs` that never ends."""
    while len(marks := list(Path().glob("hung-*"))) < count:
        assert program.poll() is None
        time.sleep(0.05)
    return [psutil.Process(int(mark.name.removeprefix("hung-"))) for mark in marks]


def batches():
    """Those that `plugins.Echo` was given."""
    return [[int(n) for n in line.split()] for line in Path("batches.txt").read_text().splitlines()]


@st.composite
def mutations(draw, whole):
    """Any bytes, or a sound file that is cut, or has a stretch replaced."""
    start = draw(st.integers(0, len(whole)))
    end = draw(st.sampled_from([start, start + 1, start + 2, start + 9, len(whole)]))
    words = st.sampled_from(
        [b"-", b"0", b"1e99", b"9" * 30, b"9" * 5000, b"null", b"[]", b"\\u0000"]
    )
    return whole[:start] + draw(st.binary() | words) + whole[end:]


def save_as_tuned(options):
    """For `tuned="."`."""
    saved = TuneResult(folder="", options=options, samples_per_second=1, system={}, trials=[])
    Path("tuned.json").write_text(saved.model_dump_json())


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


every_sampler = pytest.mark.parametrize(
    "name",
    ["builtin", *(pytest.param(n, marks=pytest.mark.dgl) for n in ("dgl", "graphbolt", "pyg"))],
)
cpu_and_gpu = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
