"""A seed sees the graph as it stood at its time."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch_geometric import nn as pyg
from torch_geometric.data import Data

from rgat_bench import InputError, Predictor
from tests.times.graphs import (
    BOUGHT,
    BUYS,
    LAST_TIME,
    MODULES,
    NODES,
    AsRelBenchWrites,
    as_it_stood,
    assert_close,
    case,
    forward,
    latest_subgraph,
    one_type,
    own_answers,
    times,
    typed,
)

pytestmark = pytest.mark.usefixtures("checked_kernels")
EITHER = pytest.mark.parametrize("on", ["nodes", "edges"])


def opened(data, module, **options):
    return Predictor(
        dataset=data, model=module, device="cpu", **{"time_attribute": "when"} | options
    )


def asked(count=24):
    return torch.randint(NODES, (count // 2,)).repeat(2), times(count) - 1


@EITHER
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, None) for name in [*MODULES, "typed"]),
        *((n, "pyg") for n in ("gcn", "weighted", "typed")),
    ],
)
def test_with_every_edge_the_answer_is_the_modules_own_on_the_graph_as_it_stood(on, name, backend):
    data, module = case(name, on)
    ids, at = asked()
    with opened(data, module, backend=backend, max_batchsize=32) as predictor:
        assert predictor.backend == (backend or ("pyg" if name == "centred" else "fused"))
        assert_close(predictor.predict(ids, time=at), own_answers(module, data, ids, at))
        has_own = on == "nodes" and name != "typed"
        own = data.when if has_own else [LAST_TIME] * NODES
        assert_close(predictor.predict(), own_answers(module, data, range(NODES), own))
        many = torch.cat([torch.arange(40), ids]), torch.cat([torch.full([40], 17), at])
        assert_close(predictor.predict(many[0], time=many[1]), own_answers(module, data, *many))


@EITHER
@pytest.mark.parametrize("backend", ["fused", "pyg"])
@pytest.mark.parametrize("name", ["sage", "typed"])
def test_last_takes_the_latest_edges_and_the_later_of_equals(on, backend, name):
    data, module = case(name, on)
    fanouts = [3, 2] if name == "sage" else [3, 12]
    ids, at = asked()
    parts = [latest_subgraph(data, *each, fanouts) for each in zip(ids, at, strict=True)]
    expected = torch.stack([forward(module, part)[part.node_types[0]][0] for part in parts])
    with opened(
        data, module, backend=backend, fanouts=fanouts, temporal_strategy="last"
    ) as predictor:
        assert_close(predictor.predict(ids, time=at), expected)
        with ThreadPoolExecutor(8) as callers:
            alone = callers.map(
                lambda i, t: predictor.predict([i], time=t), ids.tolist(), at.tolist()
            )
            assert_close(torch.cat(list(alone)), expected)


@EITHER
@pytest.mark.parametrize("name", ["gcn", "weighted"])
def test_gcn_with_fanouts_has_the_degrees_of_that_time(on, name):
    """The graph as it stood has no later edges to leave out, and its degrees are the whole's."""
    data, module = case(name, on)
    snapshot, present = as_it_stood(data, 25)
    store = snapshot.edge_stores[0]
    earlier = data.clone()
    earlier.update({key: value for key, value in store.items() if key != "edge_index"})
    earlier.edge_index = present["node"][store.edge_index]
    with (
        opened(data, module, fanouts=[2, 2]) as predictor,
        opened(earlier, module, fanouts=[2, 2], backend="pyg") as on_earlier,
    ):
        ids = present["node"]
        assert_close(predictor.predict(ids, time=25), on_earlier.predict(ids, time=LAST_TIME))


def test_uniform_draws_each_edge_that_counts_equally_often():
    sources = 24
    data = Data(x=torch.eye(sources + 1), when=torch.randperm(sources))
    data.edge_index = torch.stack([torch.arange(1, sources + 1), torch.zeros(sources).long()])
    module = pyg.SimpleConv()
    with opened(data, module, fanouts=[4], draws="fresh") as predictor:
        drawn = torch.cat([predictor.predict([0], time=14) for _ in range(1500)])[:, 1:]
    assert (drawn.sum(1) == 4).all()
    assert drawn.max() == 1
    assert not drawn[:, data.when > 14].any()
    assert chisquare(drawn.sum(0)[data.when <= 14]).pvalue > 0.001


@EITHER
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gcn", {}),
        ("centred", {}),
        ("gcn", {"fanouts": [2, 2]}),
        ("gat", {"fanouts": [2, 2], "temporal_strategy": "last"}),
    ],
    ids=str,
)
def test_nothing_after_a_seeds_time_moves_its_answer(on, name, options):
    data, module = case(name, on)
    time = 22
    ids = (data.when <= time).nonzero()[:, 0] if on == "nodes" else torch.arange(NODES)
    with opened(data, module, **options) as predictor:
        expected = predictor.predict(ids, time=time)
    for seed in range(2):
        torch.manual_seed(seed)
        other = data.clone()
        is_later = data.when > time
        other.when[is_later] = time + 1 + times(int(is_later.sum()))
        if on == "nodes":
            other.x[is_later] = torch.randn(int(is_later.sum()), 6)
            other.x = torch.cat([other.x, torch.randn(5, 6)])
            other.when = torch.cat([other.when, torch.full([5], time + 1)])
            is_later = is_later[data.edge_index].any(0)
            new = torch.stack([torch.randint(NODES, NODES + 5, (50,)), torch.randint(NODES, (50,))])
            new = torch.cat([new, new.flip(0)], 1)
        else:
            new = torch.randint(NODES, (2, 100))
        is_kept = ~is_later | (torch.rand(len(is_later)) < 0.5)
        other.edge_index = torch.cat([new, data.edge_index[:, is_kept]], 1)
        if on == "edges":
            other.when = torch.cat([time + 1 + times(100), other.when[is_kept]])
        with opened(other, module, **options) as predictor:
            assert_close(predictor.predict(ids, time=time), expected)


def counting(when, **options):
    """Node 0's output is the number of its edges that count."""
    count = len(when)
    edges = torch.stack([torch.arange(1, count + 1), torch.zeros(count).long()])
    data = Data(x=torch.ones(count + 9, 1), edge_index=edges, when=when)
    predictor = opened(data, pyg.SimpleConv(), **options)
    return lambda time: predictor.predict([0] * np.size(time), time=time).ravel().tolist()


def test_times_are_compared_exactly_in_any_form():
    noon = 1_700_049_600 * 10**9  # 2023-11-15T12:00Z
    count = counting(torch.tensor([noon - 1, noon, noon + 1]))
    assert count([noon - 2, noon - 1, noon, noon + 1]) == [0, 1, 2, 3]
    assert count(["2023-11-15", "2023-11-15T13:00+01:00", "2023-11-15 12:00:00.000000001"]) == [
        0,
        2,
        3,
    ]
    assert count(np.datetime64("9999-12-31")) == [3]
    assert count(datetime(2023, 11, 15, 7, tzinfo=timezone(timedelta(hours=-5)))) == [2]
    assert count([float("inf"), float("-inf")]) == [3, 0]
    for bad, cause in [
        ("11/15/2023", "ISO dates"),
        (float("nan"), "lacks a time"),
        ([True], "numbers"),
    ]:
        with pytest.raises(InputError, match=cause):
            count(bad)

    count = counting(torch.tensor([-1.5, -0.0, 0.25, torch.nan, 2.0**53 + 4], dtype=torch.float64))
    assert count([-2.0, -1.5, 0.0, 0.2499]) == [1, 2, 3, 3]
    assert count([2**53 + 3, 2**53 + 4]) == [4, 5]
    with pytest.raises(InputError, match="give numbers, or"):
        count("1970-01-02")
    assert counting(torch.tensor([0, 1, 2]), time_unit="D")(["1970-01-02T23:59", "1970-01-03"]) == [
        2,
        3,
    ]


def test_a_seed_that_would_see_its_future_is_refused_until_the_user_chooses():
    data, module = case("sage", "nodes")
    data.time = data.pop("when")
    with pytest.raises(InputError, match=r"would see its future.*`time_attribute` none"):
        opened(data, module, time_attribute=None)
    with opened(data, module, time_attribute="none") as predictor:
        assert_close(predictor.predict(), module(data.x, data.edge_index))
        with pytest.raises(InputError, match="`time_attribute`"):
            predictor.predict([0], time=3)
    data.edge_index = data.edge_index[
        :, data.time[data.edge_index[0]] <= data.time[data.edge_index[1]]
    ]
    opened(data, module, time_attribute=None).close()
    data.edge_time = torch.full([data.num_edges], LAST_TIME)
    with pytest.raises(InputError, match="edge_time and time"):
        opened(data, module, time_attribute=None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "static"}, "static on cpu cannot honour `time_attribute`"),
        ({"backend": "tests.plugins:Plain"}, "Plain on cpu cannot honour"),
        ({"time_attribute": "then"}, "no such attribute .* it has when"),
        ({"time_attribute": None, "temporal_strategy": "last"}, "does not apply"),
    ],
)
def test_what_lacks_time_refuses_it_by_name(options, cause):
    with pytest.raises(InputError, match=cause):
        opened(*case("sage", "edges"), **options)


@EITHER
@pytest.mark.parametrize("name", ["gcn", "centred"])
def test_new_nodes_and_edges_bring_their_times(on, name):
    data, module = case(name, on)
    rows, edges = torch.randn(2, 6), torch.randint(NODES + 2, (2, 40))
    edges[:, :2] = torch.tensor([[3, NODES], [NODES, NODES]])
    when = times(2 if on == "nodes" else 40)
    grown = Data(x=torch.cat([data.x, rows]), edge_index=torch.cat([data.edge_index, edges], 1))
    grown.when = torch.cat([data.when, when])
    ids, at = torch.arange(40, NODES + 2), times(22)
    expected = own_answers(module, grown, ids, at)
    new = {"new_nodes": rows, "new_edges": edges, "new_attributes": {"when": when}}
    with opened(data, module) as predictor:
        assert_close(predictor.predict(ids, time=at, **new), expected)
        if on == "nodes":
            assert_close(
                predictor.predict(ids, **new), own_answers(module, grown, ids, grown.when[ids])
            )
        predictor.add(**new)
        assert_close(predictor.predict(ids, time=at), expected)


@EITHER
def test_links_have_the_neighbours_and_the_candidates_of_their_time(on):
    data, module = case("typed", on)
    users, at = torch.arange(6), torch.tensor([5, 30, 5, 18, 30, LAST_TIME])
    with opened(data, module, decoder="dot", link=BUYS) as predictor:
        targets, scores = predictor.recommend(users, 4, time=at)
        assert_close(predictor.score(torch.stack([users, targets[:, 0]]), time=at), scores[:, 0])
    for user, time in zip(users, at, strict=True):
        snapshot, present = as_it_stood(data, time)
        z = forward(module, snapshot)
        own = z["item"] @ z["user"][user]
        sources, known = snapshot[BUYS].edge_index
        own[known[sources == user]] = -torch.inf
        assert_close(scores[user], own.topk(4).values)
        assert targets[user].tolist() == present["item"][own.topk(4).indices].tolist()


@pytest.mark.parametrize("fanouts", [None, [3, 12]])
@torch.no_grad()
def test_a_module_that_reads_its_seeds_gets_what_the_loader_gives(fanouts):
    data, _ = case("typed", "nodes")
    module = AsRelBenchWrites(data).eval()
    ids, at = asked()
    numbered = typed(data)
    numbered["user"].n_id = torch.arange(NODES)
    expected = []
    for seed, time in zip(ids, at, strict=True):
        part = latest_subgraph(numbered, seed, time, fanouts or [99, 99])
        for store in part.node_stores:
            store.batch = torch.zeros(len(store.x), dtype=torch.long)
        part["user"].update({"seed_time": time[None], "batch_size": 1})
        expected.append(module(part, "user"))
    with opened(data, module, fanouts=fanouts, temporal_strategy="last") as predictor:
        assert predictor.backend == "pyg"
        assert_close(predictor.predict(ids, time=at), torch.cat(expected))
    with pytest.raises(InputError, match="To get seed_time"):
        opened(data, module, time_attribute=None)


def test_times_on_both_nodes_and_edges_are_refused():
    data, module = case("typed", "nodes")
    data[BOUGHT].when = times(data[BOUGHT].num_edges)
    with pytest.raises(InputError, match="not both"):
        opened(data, module)


def test_our_own_models_keep_their_self_loops_at_every_time():
    data = one_type("edges")
    data.y = torch.randint(3, (NODES,))
    earlier = Data(x=data.x, y=data.y, edge_index=data.edge_index[:, data.when <= 9])
    mine = {"random_weights": True, "fanouts": [-1, -1], "device": "cpu"}
    with (
        Predictor(dataset=data, time_attribute="when", **mine) as timed,
        Predictor(dataset=earlier, **mine) as plain,
    ):
        assert_close(timed.predict(time=9), plain.predict())
