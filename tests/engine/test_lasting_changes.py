"""`add` and `remove_edges` change the graph for all later calls, before a merge and after it."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.data import Data
from torch_geometric.transforms import ToUndirected

from rgat_bench import InputError, Predictor
from rgat_bench.engine import changes
from tests.support import wait_until
from tests.times.graphs import (
    BOUGHT,
    BUYS,
    MODULES,
    NODES,
    assert_close,
    case,
    forward,
    own_answers,
    times,
    typed,
)

pytestmark = pytest.mark.usefixtures("checked_kernels")


@pytest.fixture
def merges_by_hand(monkeypatch):
    monkeypatch.setattr(changes.Changes, "_start_timer", lambda self, process: None)
    return lambda predictor: predictor._engine.merge_now()


def untimed(name):
    data, module = case(name, "edges")
    for store in data.stores:
        store.pop("when", None)
    return data, module


def without(data, pairs):
    is_removed = (data.edge_index[:, :, None] == pairs[:, None]).all(0).any(1)
    return data.edge_subgraph(~is_removed)


def change_at_random(predictor, data):
    """Makes the same change to a plain `Data`, and returns that."""
    count, kind = len(data.x), torch.randint(4, ()).item()
    if kind == 0:
        emptied = data.edge_index[:, data.edge_index[1] == data.edge_index[1, -1]]
        pairs = torch.cat([emptied, data.edge_index[:, :9], torch.randint(count, (2, 3))], 1)
        predictor.remove_edges(pairs)
        return without(data, pairs)
    data = data.clone()
    if kind == 1:
        data.x[[0, count - 1]] = rows = torch.randn(2, 6)
        predictor.update([0, count - 1], rows)
        return data
    rows = torch.randn(2 * (kind - 2), 6)
    edges = torch.randint(count + len(rows), (2, 14))
    edges[:, 0] = data.edge_index[:, 0]  # a repeat
    new = {"edge_weight": torch.rand(14), "when": times(14)}
    new = {name: values for name, values in new.items() if name in data}
    data.x, data.edge_index = torch.cat([data.x, rows]), torch.cat([data.edge_index, edges], 1)
    data.update({name: torch.cat([data[name], values]) for name, values in new.items()})
    numbers = predictor.add(new_nodes=rows, new_edges=edges, new_attributes=new)
    rows += 1  # the user's tensor is theirs again
    assert numbers.tolist() == list(range(count, len(data.x)))
    return data


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, None) for name in MODULES), ("gcn", "pyg"), ("sage", "tests.plugins:Plain")],
)
def test_every_later_answer_is_the_modules_own_on_the_changed_graph(merges_by_hand, name, backend):
    data, module = untimed(name)
    given, original = data, data.clone()
    with Predictor(
        dataset=data, model=module, backend=backend, device="cpu", max_batchsize=64
    ) as predictor:
        for step in range(14):
            data = change_at_random(predictor, data)
            expected = forward(module, typed(data))["node"]
            assert_close(predictor.predict(range(len(data.x) - 50, len(data.x))), expected[-50:])
            if name != "weighted":
                own = {
                    "new_nodes": torch.randn(1, 6),
                    "new_edges": torch.tensor([[0], [len(data.x)]]),
                }
                grown = Data(
                    torch.cat([data.x, own["new_nodes"]]),
                    torch.cat([data.edge_index, own["new_edges"]], 1),
                )
                assert_close(
                    predictor.predict([len(data.x)], **own),
                    forward(module, typed(grown))["node"][-1:],
                )
            if step % 5 == 4:
                merges_by_hand(predictor)
                assert_close(predictor.predict(), expected)
    assert all(torch.equal(given[key], original[key]) for key in original.keys())  # noqa: SIM118


@pytest.mark.parametrize("name", ["gcn", "weighted", "centred"])
def test_times_follow_the_changes(merges_by_hand, name):
    data, module = case(name, "edges")
    with Predictor(dataset=data, model=module, time_attribute="when", device="cpu") as predictor:
        for step in range(9):
            data = change_at_random(predictor, data)
            if step % 4 == 3:
                merges_by_hand(predictor)
            ids, at = range(len(data.x) - 12, len(data.x)), times(12)
            assert_close(predictor.predict(ids, time=at), own_answers(module, data, ids, at))


@pytest.mark.parametrize(
    "time",
    [{}, {"time_attribute": "when"}, {"time_attribute": "when", "temporal_strategy": "last"}],
    ids=str,
)
def test_with_fanouts_old_and_new_edges_are_drawn_alike(merges_by_hand, time):
    data, module = case("gcn", "edges") if time else untimed("gcn")
    mine = {"model": module, "fanouts": [3, 2], "device": "cpu", **time}
    with Predictor(dataset=data, **mine) as predictor:
        for _ in range(8):
            data = change_at_random(predictor, data)
        with Predictor(dataset=data, **mine) as fresh:
            expected = fresh.predict()
        assert_close(predictor.predict(), expected)
        merges_by_hand(predictor)
        assert_close(predictor.predict(), expected)


@pytest.mark.parametrize("is_timed", [False, True])
def test_thousands_of_unmerged_edges_give_the_modules_own_answers(merges_by_hand, is_timed):
    """A long patch is searched in another way. Some nodes gain no edge, and one loses all."""
    data, module = case("gcn", "edges") if is_timed else untimed("gcn")
    time = {"time_attribute": "when"} if is_timed else {}
    count = len(data.x)
    edges = torch.randint(count, (2, 9000))
    edges = edges[:, edges[1] % 3 != 1]
    new = {"when": times(edges.shape[1])} if is_timed else {}
    with Predictor(dataset=data, model=module, backend="fused", device="cpu", **time) as predictor:
        predictor.add(new_edges=edges, new_attributes=new)
        data = data.clone()
        data.edge_index = torch.cat([data.edge_index, edges], 1)
        data.update({name: torch.cat([data[name], values]) for name, values in new.items()})
        predictor.remove_edges(lost := data.edge_index[:, data.edge_index[1] == 2])
        data = without(data, lost)
        for ids in torch.arange(6), torch.arange(count - 6, count):
            at = times(6) if is_timed else None
            expected = (
                own_answers(module, data, ids, at)
                if is_timed
                else forward(module, typed(data))["node"][ids]
            )
            assert_close(predictor.predict(ids, time=at), expected)


@pytest.mark.parametrize("name", ["gcn", "centred"])
def test_recommendations_follow_the_changes(merges_by_hand, name):
    data, module = untimed(name)
    with Predictor(dataset=data, model=module, decoder="dot", device="cpu") as predictor:
        for step in range(12):
            z = forward(module, typed(data))["node"]
            scores = (z @ z.T).fill_diagonal_(-torch.inf)
            scores[tuple(data.edge_index)] = -torch.inf
            assert_close(predictor.recommend(k=5)[1], scores.topk(5).values)
            data = change_at_random(predictor, data)
            if step % 3 == 2:
                merges_by_hand(predictor)


def test_add_reverse_adds_what_to_undirected_would():
    data, module = untimed("typed")
    like = "item", "like", "item"
    new = {
        BUYS: torch.tensor([[1, NODES], [2, 3]]),
        like: torch.tensor([[4, 5, 7, 8], [6, 5, 8, 7]]),
    }
    mirrored = ToUndirected()(Data(edge_index=new[like], num_nodes=9)).edge_index
    grown = data.clone()
    grown["user"].x = torch.cat([data["user"].x, row := torch.randn(1, 6)])
    for relation, edges in {BUYS: new[BUYS], BOUGHT: new[BUYS].flip(0), like: mirrored}.items():
        grown[relation].edge_index = torch.cat([data[relation].edge_index, edges], 1)
    expected = forward(module, grown)
    with Predictor(dataset=data, model=module, device="cpu") as predictor:
        given = {"new_nodes": {"user": row}, "new_edges": new, "add_reverse": True}
        assert_close(predictor.predict(**given), expected["user"])
        assert predictor.add(**given)["user"].tolist() == [NODES]
        assert_close(predictor.predict(node_type="item"), expected["item"])
        predictor.remove_edges({BOUGHT: new[BUYS].flip(0)[:, 1:]}, add_reverse=True)
        for relation in (BUYS, BOUGHT):
            grown[relation].edge_index = grown[relation].edge_index[:, :-1]
        assert_close(predictor.predict(), forward(module, grown)["user"])


def test_a_bad_change_changes_nothing_and_own_ids_last():
    data, module = untimed("sage")
    data.key = [f"n{number}" for number in range(NODES)]
    with Predictor(
        dataset=data, model=module, id_attribute="key", decoder="dot", device="cpu"
    ) as predictor:
        before = predictor.predict()
        with pytest.raises(InputError, match="'nobody'"):
            predictor.add(new_nodes=data.x[:1], new_ids=["new"], new_edges=[["nobody"], ["new"]])
        assert torch.equal(predictor.predict(), before)
        predictor.add(new_nodes=data.x[:1], new_ids=["new"], new_edges=[["n1"], ["new"]])
        with pytest.raises(InputError, match="an id of its own"):
            predictor.add(new_nodes=data.x[:1], new_ids=["new"])
        assert torch.equal(predictor.predict(["new"]), predictor.predict()[-1:])
        assert predictor.recommend(["n2"], 1, candidates=["new"])[0].tolist() == [["new"]]


def test_calls_see_each_change_whole_and_keep_their_own_new_nodes_while_others_are_added():
    """Each change gives every old node one more edge, from a new node, so all outputs are equal."""
    data = Data(x=torch.ones(NODES, 1), edge_index=torch.arange(NODES).repeat(2, 1))
    data.key = [f"n{number}" for number in range(NODES)]
    is_done = threading.Event()
    mine = {"id_attribute": "key", "max_batchsize": 16, "fanouts": [1000], "device": "cpu"}
    with Predictor(dataset=data, model=pyg.SimpleConv(), **mine) as predictor:

        def ask_for_all():
            seen = 0
            while not is_done.is_set():
                (count,) = predictor.predict(data.key).unique().tolist()
                assert count >= seen
                seen = count

        def ask_for_a_guest():
            new = {"new_nodes": [[7.0], [0.0]], "new_ids": ["a", "b"], "new_edges": [["a"], ["b"]]}
            while not is_done.is_set():
                assert predictor.predict(["b"], **new).item() == 7

        with ThreadPoolExecutor(4) as threads:
            callers = list(map(threads.submit, [ask_for_all, ask_for_a_guest] * 2))
            try:
                for number in range(150):
                    name = f"added {number}"
                    predictor.add(
                        new_nodes=[[1.0]], new_ids=[name], new_edges=[[name] * NODES, data.key]
                    )
                    assert predictor.predict(["n0"]).item() == number + 2
            finally:
                is_done.set()
            for caller in callers:
                caller.result()
        wait_until(lambda: predictor._engine._store.backlog.is_empty)


@pytest.mark.parametrize("name", ["gcn", "centred"])
def test_a_merge_frees_the_graph_before_it_without_the_garbage_collector(merges_by_hand, name):
    data, module = untimed(name)
    with Predictor(dataset=data, model=module, decoder="dot", device="cpu") as predictor:
        graphs = []
        gc.disable()
        try:
            for node in range(4):
                predictor.add(new_edges=[[0], [node]])
                merges_by_hand(predictor)
                predictor.recommend([0])
                graphs.append(weakref.ref(predictor._engine._store.current.graph))
            assert [graph() for graph in graphs[:-2]] == [None, None]
        finally:
            gc.enable()


def test_answers_stay_right_if_a_merge_fails(merges_by_hand, monkeypatch, caplog):
    data, module = untimed("centred")
    with Predictor(dataset=data, model=module, device="cpu") as predictor:
        predictor.remove_edges(data.edge_index[:, :50])
        with monkeypatch.context() as patched:
            patched.setattr("rgat_bench.graph.versions.merged", lambda graph: bytearray(2**62))
            expected = forward(module, typed(without(data, data.edge_index[:, :50])))["node"]
            assert_close(predictor.predict(), expected)
        assert "could not be merged" in caplog.text
        assert_close(predictor.predict(), expected)


@pytest.mark.slow
def test_memory_stays_level_while_a_million_edges_come_and_go():
    data = Data(x=torch.randn(20_000, 6), edge_index=torch.randint(20_000, (2, 100_000)))
    memory = []
    with Predictor(
        dataset=data, model=MODULES["sage"](), fanouts=[5, 5], device="cpu"
    ) as predictor:
        for _ in range(10):
            for edges in torch.randint(20_000, (100, 2, 1000)):
                predictor.add(new_edges=edges)
                predictor.predict(edges[1, :8])
                predictor.remove_edges(edges)
            predictor._engine.merge_now()
            gc.collect()
            memory.append(psutil.Process().memory_info().rss)
    assert memory[-1] - memory[2] < 11e6  # the edges in between would take 11 MB as an edge index
