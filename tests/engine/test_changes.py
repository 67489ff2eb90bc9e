"""New nodes, updates, other node types and other layers all equal plain PyG."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.data import Data

from rgat_bench import InputError, Predictor, RunError
from rgat_bench.backends.fused.cpu.backend import FusedCpuBackend
from rgat_bench.engine.local_backend import LocalBackend
from rgat_bench.importing import importer
from tests.plugins import Plain
from tests.users import (
    RELATIONS,
    awkward_graph,
    hashed_ids,
    plain_graph,
    sage,
    typed_graph,
    typed_sage,
    whole_graph_output,
    write_graphbolt,
)

MODULES = {
    "sage": sage,
    "gcn": lambda: pyg.GCN(12, 8, 2, 5),
    "gcn without loops": lambda: pyg.GCN(12, 8, 2, 5, add_self_loops=False),
    "gat": lambda: pyg.GAT(12, 8, 2, 5, heads=2),
    "not taken over": lambda: pyg.EdgeCNN(12, 8, 2, 5),
    "not local": lambda: sage(norm="layer_norm"),
}


def opened(module, data, **options):
    return Predictor(dataset=data, model=module.eval(), device="cpu", **options)


def grown(data, rows, edges):
    return Data(torch.cat([data.x, rows]), torch.cat([data.edge_index, edges], 1))


def additions(nodes, count=3, edges=40, width=12, seed=0):
    """Has edges between old nodes, repeated edges and self-loops, and a last node without any."""
    generator = torch.Generator().manual_seed(seed)
    ends = torch.randint(nodes - 8, nodes + max(0, count - 1), (2, edges), generator=generator)
    return torch.randn(count, width, generator=generator), torch.cat([ends, ends[:, :2]], 1)


def close(found, expected, tolerance=1e-4):
    assert_close(found, expected, rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize(
    ("kind", "backend"), [*((kind, None) for kind in MODULES), ("gcn", "pyg"), ("gcn", Plain)]
)
def test_new_nodes_give_the_answer_on_the_grown_graph_for_one_call(kind, backend):
    data, module = awkward_graph(), MODULES[kind]().eval()
    with opened(module, data, backend=backend, max_batchsize=64) as predictor:

        @settings(max_examples=8)
        @given(st.integers(0, 4), st.integers(0, 40), st.integers(0, 99))
        def check(count, edges, seed):
            rows, ends = additions(300, count, edges, seed=seed)
            expected, ids = (
                whole_graph_output(module, grown(data, rows, ends)),
                [299 + count, 295, 3],
            )
            close(predictor.predict(new_nodes=rows, new_edges=ends), expected)
            close(
                predictor.predict(ids, new_nodes=rows.numpy(), new_edges=ends.tolist()),
                expected[ids],
            )

        check()
        close(predictor.predict(), whole_graph_output(module, data))


@pytest.mark.parametrize("backend", ["fused", "pyg"])
@pytest.mark.parametrize("options", [{}, {"sampling": "disjoint"}], ids=str)
def test_with_fanouts_new_nodes_draw_what_they_would_in_the_grown_graph(backend, options):
    data, module, (rows, ends) = plain_graph(), pyg.GCN(12, 8, 2, 5), additions(150)
    options, ids = options | {"backend": backend, "fanouts": [2, 2]}, range(140, 153)
    with (
        opened(module, data, **options) as small,
        opened(module, grown(data, rows, ends), **options) as large,
    ):
        close(small.predict(ids, new_nodes=rows, new_edges=ends), large.predict(ids))


@pytest.mark.parametrize("degree", [300, 5000, 50_000])
def test_a_new_hub_with_more_edges_than_any_node_had_stays_on_the_kernels(
    degree, monkeypatch, checked_kernels
):
    monkeypatch.delattr(LocalBackend, "_on_reference_model")
    data, module, rows = plain_graph(), sage(), torch.randn(1, 12)
    ends = torch.stack([torch.randint(150, [degree]), torch.full([degree], 150)])
    with opened(module, data) as predictor:
        found = predictor.predict([150], new_nodes=rows, new_edges=ends)
    close(found, whole_graph_output(module, grown(data, rows, ends))[150:])


@pytest.mark.parametrize("width", [12, 70])
def test_new_and_updated_rows_take_the_tables_own_number_format(width):
    data, (rows, ends) = plain_graph(width=width), additions(150, width=width)
    data.x[:, 0] += 2000  # so that the columns are balanced
    rows[:, 0] += 2000
    module = sage(width)
    module.convs[0].lin_l.weight.data[:, 0] = module.convs[0].lin_r.weight.data[:, 0] = 1e-4
    with opened(module, data, dtype="int8", feature_dtype="int8") as predictor:
        found = predictor.predict(new_nodes=rows, new_edges=ends)
        close(found, whole_graph_output(module, grown(data, rows, ends)), 0.04)
        predictor.update([5, 6, 7], rows)
        data.x[5:8] = rows
        close(predictor.predict(), whole_graph_output(module, data), 0.04)


def test_our_own_models_new_nodes_get_their_self_loops():
    data, (rows, ends) = plain_graph(), additions(150)
    (larger := grown(data, rows, ends)).y = torch.arange(153) % 5
    for name in ("rgat", "gcn"):
        options = {"model_name": name, "random_weights": True, "fanouts": [3, 2], "device": "cpu"}
        with (
            Predictor(dataset=data, **options) as small,
            Predictor(dataset=larger, **options) as large,
        ):
            close(small.predict(new_nodes=rows, new_edges=ends), large.predict())


@pytest.mark.parametrize("backend", ["fused", "pyg"])
def test_each_type_can_be_asked_for_grown_and_updated(backend):
    data = typed_graph()
    module, now = typed_sage(data), data.clone()

    def plain(graph):
        with torch.no_grad():
            return module(graph.x_dict, graph.edge_index_dict)

    with opened(module, data, backend=backend) as predictor:
        data["item"].x.zero_()  # the user's tensors are no longer read
        predictor.update([0, 3], rows := torch.randn(2, 21), node_type="item")
        now["item"].x[[0, 3]] = rows
        close(predictor.predict(node_type="item"), plain(now)["item"])
        predictor.update(torch.arange(120), rows := torch.randn(120, 12))
        now["user"].x = rows
        larger, new = now.clone(), {"user": torch.randn(2, 12), "item": torch.randn(1, 21)}
        for name, rows in new.items():
            larger[name].x = torch.cat([larger[name].x, rows])
        edges = {
            r: torch.tensor([[0, len(larger[r[0]].x) - 1], [len(larger[r[2]].x) - 1, 0]])
            for r in RELATIONS
        }
        for relation, ends in edges.items():
            larger[relation].edge_index = torch.cat([larger[relation].edge_index, ends], 1)
        for name in ("user", "item"):
            close(predictor.predict(node_type=name), plain(now)[name])
            close(
                predictor.predict(node_type=name, new_nodes=new, new_edges=edges),
                plain(larger)[name],
            )


def test_another_type_is_answered_without_importing_the_module_again(monkeypatch):
    module = typed_sage(data := typed_graph())
    expected = module(data.x_dict, data.edge_index_dict)["item"].detach()
    with opened(module, data) as predictor:
        for step in ("fit_module", "find_localities", "trace"):
            monkeypatch.delattr(importer, step)
        threads = threading.active_count()
        close(predictor.predict(node_type="item"), expected)
        assert threading.active_count() == threads


def test_an_optional_argument_that_would_change_only_another_type_refuses_only_that():
    class WeighsItems(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.relation = next(r for r in RELATIONS if r[::2] == ("user", "item"))
            self.users, self.items = torch.nn.Linear(12, 5), pyg.GraphConv((12, 21), 5)

        def forward(self, x_dict, edge_index_dict, edge_weight_dict=None):
            weights = edge_weight_dict and edge_weight_dict[self.relation]
            ends = x_dict["user"], x_dict["item"]
            items = self.items(ends, edge_index_dict[self.relation], weights)
            return {"user": self.users(x_dict["user"]), "item": items}

    data, module = typed_graph(), WeighsItems()
    data[module.relation].edge_weight = torch.rand(data[module.relation].num_edges)
    with opened(module, data) as predictor:
        close(predictor.predict(), module.users(data["user"].x).detach())
        with pytest.raises(InputError, match="edge_weight, which would change the output"):
            predictor.predict(node_type="item")


def test_a_backend_that_cannot_follow_an_update_gives_no_stale_answer():
    class MadeOnce(Plain):
        made = iter([True, False, True])

        def __init__(self, workload):
            if not next(self.made):
                raise MemoryError
            super().__init__(workload)

    data, module = plain_graph(), sage()
    with opened(module, data, backend=MadeOnce) as predictor:
        with pytest.raises(MemoryError):
            predictor.update([0], data.x[1:2])
        with pytest.raises(RunError, match="could not be made again"):
            predictor.predict([0])
        predictor.update([0], data.x[:1])
        close(predictor.predict(), whole_graph_output(module, data))


@pytest.mark.parametrize(
    ("kind", "backend"),
    [("sage", None), ("sage", Plain), ("not taken over", None), ("not local", None)],
)
def test_an_update_reaches_later_calls_and_never_the_users_data(kind, backend):
    data, module = plain_graph(), MODULES[kind]().eval()
    folder, now = Path(write_graphbolt(data, "numpy")), data.clone()
    files = {file: file.read_bytes() for file in folder.rglob("*.npy")}
    for source in ({"dataset": data}, {"dataset_path": folder}):
        now.x = data.x.clone()
        with Predictor(
            **source, model=module, backend=backend, device="cpu", max_batchsize=64
        ) as predictor:
            for ids in ([3, 0], [149, 3]):
                now.x[ids] = rows = torch.randn(2, 12)
                predictor.update(ids, rows)
                close(predictor.predict(), whole_graph_output(module, now))
                close(predictor.predict([3]), whole_graph_output(module, now)[[3]])
    assert torch.equal(data.x, plain_graph().x)
    assert all(file.read_bytes() == content for file, content in files.items())


def test_integer_features_stay_exact_and_other_values_are_refused():
    module, data = hashed_ids()
    rows, ends = data.x[:2] + 1, torch.tensor([[150, 151], [0, 150]])
    with opened(module, data) as predictor:
        close(
            predictor.predict(new_nodes=rows, new_edges=ends),
            whole_graph_output(module, grown(data, rows, ends)),
        )
        predictor.update([5, 6], rows)
        (now := data.clone()).x[5:7] = rows
        close(predictor.predict(), whole_graph_output(module, now))
        with pytest.raises(InputError, match="in int64, and these are not"):
            predictor.update([5], torch.full(rows[:1].shape, 0.5))


def test_a_call_of_many_batches_sees_all_of_an_update_or_none(monkeypatch):
    data, module, stop = plain_graph(), sage(), threading.Event()
    versions = [data.x.clone(), torch.randn(150, 12)]
    expected = [whole_graph_output(module, Data(x, data.edge_index)) for x in versions]
    monkeypatch.setattr(FusedCpuBackend, "prefers_one_pass", lambda *_: False)

    def ask(ids):
        seen = set()
        while not stop.is_set():
            found = predictor.predict(ids)
            (version,) = (n for n in (0, 1) if torch.allclose(found, expected[n][ids], atol=1e-4))
            seen.add(version)
        return seen

    with opened(module, data, max_batchsize=16) as predictor, ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(ask, np.arange(count)) for count in (150, 150, 16, 1)]
        for turn in range(1, 60):
            predictor.update(range(150), versions[turn % 2])
            close(predictor.predict(), expected[turn % 2])
        stop.set()
        assert set.union(*(each.result() for each in callers)) == {0, 1}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.predict([0], new_nodes=torch.ones(1, 3)), "rows of 12 features"),
        (lambda p: p.predict([0], new_nodes={"cat": torch.ones(1, 3)}), "only user, item, shop"),
        (lambda p: p.predict([0], new_edges=[[0], [1]]), "dict whose keys are among"),
        (lambda p: p.predict([0], new_edges={RELATIONS[0]: [[0], [-1]]}), "-1, outside 0 to"),
        (lambda p: p.predict([0], new_edges={RELATIONS[0]: [[0], [1, 2]]}), "is not an array"),
        (lambda p: p.predict([0], new_edges={RELATIONS[0]: [[0.0], [1.0]]}), "must be integers"),
        (lambda p: p.predict([121], new_nodes=torch.ones(1, 12)), "outside 0 to 120"),
        (lambda p: p.predict(node_type="cat"), "no node type 'cat'"),
        (lambda p: p.update([1, 2], torch.ones(1, 12)), "2 ids and 1 rows"),
        (lambda p: p.update([1, 1], torch.ones(2, 12)), "names a node twice"),
        (lambda p: p.update([1, 120], torch.ones(2, 12)), "outside 0 to 119"),
    ],
)
def test_bad_changes_are_refused_and_change_nothing(typed, call, message):
    predictor, expected = typed
    with pytest.raises(InputError, match=message):
        call(predictor)
    close(predictor.predict(), expected)


@pytest.fixture(scope="module")
def typed():
    module = typed_sage(data := typed_graph())
    with opened(module, data) as predictor:
        yield predictor, whole_graph_output(module, data)


@pytest.mark.parametrize("kind", ["gcn", "gat", "not taken over", "not local"])
@pytest.mark.parametrize("name", ["convs.0", "convs.1"])
def test_a_layers_output_is_what_a_hook_sees(kind, name):
    data, module, seen = plain_graph(), MODULES[kind]().eval(), []
    module.act = torch.nn.ReLU(inplace=True)
    hooked = copy.deepcopy(module)
    hooked.get_submodule(name).register_forward_hook(lambda *call: seen.append(call[2].clone()))
    whole_graph_output(hooked, data)
    with opened(module, data, layer=name) as predictor:
        close(predictor.predict(), seen[0])
        is_before_the_norm = (kind, name) == ("not local", "convs.0")
        assert (predictor.backend == "fused") == (kind in ("gcn", "gat") or is_before_the_norm)


def test_a_layer_of_a_typed_module_serves_each_type():
    class Typed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pyg.HeteroConv({r: pyg.SAGEConv((-1, -1), 7) for r in RELATIONS})
            self.head = torch.nn.Linear(7, 5)

        def forward(self, x, edge_index):
            return self.head(self.conv(x, edge_index)["user"].relu())

    data, module = typed_graph(), Typed()
    expected = module.conv(data.x_dict, data.edge_index_dict)
    with opened(module, data, layer="conv") as predictor:
        for name in ("user", "item"):
            close(predictor.predict(node_type=name), expected[name].detach())
    with opened(module, data) as predictor, pytest.raises(InputError, match="a row for each item"):
        predictor.predict(node_type="item")


def test_a_layer_that_has_no_one_output_is_refused():
    data, module = plain_graph(), pyg.GraphSAGE(12, 8, 3, 5)
    for name, message in [
        ("convs.7", "it has .*convs.0, .*convs.2"),
        ("act", "2 times"),
        ("convs", "0 times"),
    ]:
        with pytest.raises(InputError, match=message):
            opened(module, data, layer=name)


def test_r_gats_last_layer_gives_what_its_classifier_reads(golden):
    classifier, ids = golden.model.frozen_network().classifier, golden.dataset.task.query_nodes
    with Predictor(**golden.options, layer="layers.2", device="cpu") as predictor:
        logits = predictor.predict(ids) @ classifier.terms[0].weights.T + classifier.bias
        with pytest.raises(InputError, match="only for paper"):
            predictor.predict([0], node_type="author")
    close(logits, torch.from_numpy(golden.logits))
    with pytest.raises(InputError, match=r"it has layers\.0, layers\.1, layers\.2"):
        Predictor(**golden.options, layer="convs.1", device="cpu")
