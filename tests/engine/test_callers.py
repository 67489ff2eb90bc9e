"""Callers that share an engine get what each would get alone, whatever happens to the others."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch_geometric import nn as pyg

from rgat_bench import InputError, Predictor
from rgat_bench.backends.fused.cpu import backend as fused
from rgat_bench.backends.fused.cpu import layerwise
from rgat_bench.engine.requests import Job, Request
from tests.plugins import Plain
from tests.support import wait_until
from tests.users import backend_of, plain_graph, sage, typed_graph, typed_sage, whole_graph_output

CALLERS = 64


def opened(module=None, data=None, **options):
    return Predictor(dataset=data or plain_graph(), model=module or sage(), device="cpu", **options)


def requests(nodes=40):
    """So few nodes make calls overlap, and repeat ids within one call and between calls."""
    rng = np.random.default_rng(0)
    return [rng.integers(nodes, size=size) for size in rng.choice([1, 1, 2, 5], CALLERS)]


@contextmanager
def held(predictor, waiting):
    """Keeps the backend busy, and lets it go once this many calls are in the queue."""
    scheduler = predictor._engine._process().batches
    may_end = threading.Event()
    scheduler.submit(job := Job(may_end.wait))
    wait_until(lambda: job.has_begun)
    try:
        yield scheduler._queue
        wait_until(lambda: len(scheduler._queue) > waiting)
    finally:
        may_end.set()


def watch(predictor, before=lambda ids: None):
    """Returns the list of the ids in each of the backend's batches."""
    backend, seen = backend_of(predictor), []
    method = backend.answer_batch

    def watched(batch):
        seen.append(batch.ids.tolist())
        before(batch.ids)
        return method(batch)

    backend.answer_batch = watched
    return seen


def together(predictor, lists):
    with ThreadPoolExecutor(len(lists)) as pool, held(predictor, len(lists)):
        return [pool.submit(predictor.predict, ids) for ids in lists]


@pytest.mark.parametrize("backend", ["fused", "pyg"])
@pytest.mark.parametrize(
    "options",
    [{}, {"fanouts": [3, 1]}, {"fanouts": [3, 1], "sampling": "disjoint"}],
    ids=["every edge", "shared", "disjoint"],
)
@pytest.mark.parametrize("kind", ["sage", "gcn", "typed"])
def test_merged_callers_get_what_each_gets_alone(backend, options, kind):
    data = typed_graph() if kind == "typed" else plain_graph()
    module = {"sage": sage, "gcn": lambda: pyg.GCN(12, 8, 2, 5), "typed": lambda: typed_sage(data)}
    with opened(module[kind](), data, backend=backend, **options) as predictor:
        alone, merged = list(map(predictor.predict, requests())), watch(predictor)
        assert_close([call.result() for call in together(predictor, requests())], alone)
    assert len(merged) == 1


@pytest.mark.usefixtures("checked_kernels")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fanouts": [3, 1]},
        {"fanouts": [3, 1], "sampling": "disjoint"},
        {"feature_dtype": "int8"},
    ],
    ids=["every edge", "shared", "disjoint", "int8 rows"],
)
@pytest.mark.parametrize("kind", ["gat", "gcn", "typed"])
def test_calls_with_new_nodes_are_merged_and_see_only_their_own(options, kind):
    data = typed_graph() if kind == "typed" else plain_graph()
    make = {"gat": pyg.GAT, "gcn": pyg.GCN}.get(kind)
    module, rng = make(12, 8, 2, 5) if make else typed_sage(data), np.random.default_rng(0)
    counts = {n: data[n].num_nodes for n in data.node_types} if kind == "typed" else {"node": 150}
    widths = {"user": 12, "item": 21} if kind == "typed" else {"node": 12}
    relations = data.edge_types if kind == "typed" else [("node", "to", "node")]

    def call(ids):
        if rng.random() < 0.2:
            return {"ids": ids}
        rows = {name: torch.randn(rng.integers(3), width) for name, width in widths.items()}
        # The first nodes are asked for, and the last may be new.
        near = {n: [*range(5), *range(c, c + len(rows.get(n, ())))] for n, c in counts.items()}
        edges = {r: np.stack([rng.choice(near[n], 9) for n in r[::2]]) for r in relations}
        return {
            "ids": [*ids, *next(iter(near.values()))[3:]],
            "new_nodes": rows,
            "new_edges": edges,
        }

    calls = list(map(call, requests(5)))
    with opened(module, data, **options) as predictor:
        alone, merged = [predictor.predict(**each) for each in calls], watch(predictor)
        with ThreadPoolExecutor(CALLERS) as pool, held(predictor, CALLERS):
            found = [pool.submit(predictor.predict, **each) for each in calls]
        assert_close([each.result() for each in found], alone)
    assert len(merged) == 1


def test_calls_with_new_nodes_that_are_too_large_together_are_answered_apart(monkeypatch):
    monkeypatch.setattr(fused, "_MERGED_EDGES", 10)
    added = {"new_nodes": torch.ones(1, 12), "new_edges": [[150], [3]]}
    with opened() as predictor:
        alone, batches = predictor.predict([3], **added), watch(predictor)
        with ThreadPoolExecutor(3) as pool, held(predictor, 3):
            found = [pool.submit(predictor.predict, [3], **added) for _ in range(3)]
        assert_close([each.result() for each in found], 3 * [alone])
    assert batches == [[3, 3, 3], [3], [3], [3]]


@pytest.mark.parametrize("backend", ["fused", "pyg"])
def test_with_every_edge_a_repeated_id_is_computed_once(backend):
    expected = whole_graph_output(module := sage(), plain_graph())
    with opened(module, backend=backend) as predictor:
        batches = watch(predictor)
        assert_close(predictor.predict([7, 3] * 32), expected[[7, 3] * 32])
    assert batches == [[3, 7]]


def test_only_brief_work_runs_on_a_thread_that_cannot_wait():
    data = plain_graph()
    spokes = torch.stack([torch.arange(200_000) % 148 + 2, torch.zeros(200_000).long()])
    data.edge_index = torch.cat([data.edge_index[:, (data.edge_index > 1).all(0)], spokes], 1)
    expected, threads = whole_graph_output(module := sage(), data), []
    with opened(module, data) as predictor:
        for node in (1, 0):
            request, has_ended = Request(np.array([node])), threading.Event()
            request.on_end = lambda e=has_ended: (threads.append(threading.get_ident()), e.set())
            predictor._engine.submit([request], "if brief")
            assert has_ended.wait(20)
            assert_close(torch.from_numpy(request.result()), expected[[node]], rtol=0, atol=1e-4)
    assert threads[0] == threading.get_ident() != threads[1]


@pytest.mark.parametrize(
    ("module", "backend"),
    [(sage(norm="layer_norm"), None), (sage(), Plain)],
    ids=["module", "backend"],
)
def test_calls_that_cannot_be_kept_apart_are_not_merged(module, backend):
    with opened(module, backend=backend, fanouts=[3, 1]) as predictor:
        alone, batches = list(map(predictor.predict, requests())), watch(predictor)
        assert_close([call.result() for call in together(predictor, requests())], alone)
    assert len(batches) == CALLERS


def test_a_lone_small_call_runs_on_its_callers_thread_and_a_plug_in_keeps_its_own():
    for backend, is_own in (("fused", True), (Plain, False)):
        with opened(backend=backend) as predictor:
            threads = []
            watch(predictor, lambda _, seen=threads: seen.append(threading.get_ident()))
            predictor.predict([3])
        assert (threads == [threading.get_ident()]) == is_own


def test_no_caller_holds_anothers_rows():
    with opened() as predictor:
        engine = predictor._engine
        with ThreadPoolExecutor(3) as pool, held(predictor, 3):
            calls = [pool.submit(engine.answer, Request(np.array([n]))) for n in range(3)]
        assert all(call.result().base is None for call in calls)


def test_one_callers_error_reaches_only_that_caller():
    def fail(ids):
        if 99 in ids:
            raise ArithmeticError

    with opened(fanouts=[3, 1]) as predictor:
        lists = [[99] if n % 8 == 3 else ids for n, ids in enumerate(requests())]
        alone = list(map(predictor.predict, lists))
        watch(predictor, fail)
        for ids, expected, call in zip(lists, alone, together(predictor, lists), strict=True):
            if 99 in ids:
                assert isinstance(call.exception(), ArithmeticError)
            else:
                assert_close(call.result(), expected)


def test_ctrl_c_ends_only_its_own_call_and_drops_its_ids():
    with opened(fanouts=[3, 1]) as predictor, ThreadPoolExecutor(CALLERS + 1) as pool:
        alone, merged = list(map(predictor.predict, requests())), watch(predictor)
        with held(predictor, CALLERS) as queue:
            calls = [pool.submit(predictor.predict, ids) for ids in requests()]
            pool.submit(
                lambda: (
                    wait_until(lambda: len(queue) > CALLERS + 1),
                    os.kill(os.getpid(), signal.SIGINT),
                )
            )
            with pytest.raises(KeyboardInterrupt):
                predictor.predict([99])
        assert_close([call.result() for call in calls], alone)
        assert not any(99 in ids for ids in merged)


def test_a_call_that_is_interrupted_on_its_own_thread_leaves_the_engine_free():
    def interrupt(ids):
        if 99 in ids:
            raise KeyboardInterrupt

    with opened() as predictor:
        expected = predictor.predict([1])
        watch(predictor, interrupt)
        for _ in range(5):
            with pytest.raises(KeyboardInterrupt):
                predictor.predict([99])
        assert_close(predictor.predict([1]), expected)


@pytest.mark.parametrize("backend", ["fused", "pyg"])
def test_closing_lets_each_call_finish_or_refuses_it(backend):
    expected, answered = whole_graph_output(module := sage(), plain_graph()), []
    predictor = opened(module, backend=backend, max_batchsize=32)

    def ask(ids):
        with pytest.raises(InputError, match="closed"):  # noqa: PT012
            while True:
                assert_close(predictor.predict(ids), expected[ids])
                answered.append(ids)

    with ThreadPoolExecutor(CALLERS + 1) as pool:
        calls = [pool.submit(ask, ids) for ids in [np.arange(150), *requests()]]
        wait_until(lambda: len(answered) > 2 * CALLERS)
        predictor.close()
        for call in calls:
            call.result()


def test_a_small_call_runs_between_the_steps_of_a_large_one_and_closing_waits(monkeypatch):
    monkeypatch.setattr(fused, "_PASS_EDGES", -299)
    expected = whole_graph_output(module := sage(), plain_graph())
    predictor = opened(module, threads=1, max_batchsize=16)
    steps, small = layerwise.LayerwisePass.steps, []

    def with_company(layers):
        for number, step in enumerate(steps(layers)):
            if number == 1 and len(layers.logits) == 150:
                small.append(pool.submit(predictor.predict, [7]).result(60))
                small.append(pool.submit(predictor.close))
                wait_until(lambda: predictor._engine.is_closed)
            yield step

    monkeypatch.setattr(layerwise.LayerwisePass, "steps", with_company)
    with ThreadPoolExecutor(1) as pool:
        assert_close(predictor.predict(range(150)), expected)
    assert_close(small[0], expected[[7]])


def test_a_small_call_runs_beside_a_modules_own_forward_pass():
    class Waits(pyg.EdgeCNN):
        def forward(self, x, edge_index):
            if threading.current_thread().name == "engine's background":
                began.set()
                assert may_end.wait(60)
            return super().forward(x, edge_index)

    began, may_end = threading.Event(), threading.Event()
    module = Waits(12, 8, 2, 5).eval()
    expected = whole_graph_output(module, plain_graph())
    with opened(module, max_batchsize=16) as predictor, ThreadPoolExecutor(1) as pool:
        large = pool.submit(predictor.predict, torch.arange(150))
        assert began.wait(60)
        assert_close(predictor.predict([7]), expected[[7]])
        may_end.set()
        assert_close(large.result(), expected)


def test_a_signal_handler_that_interrupts_a_batch_may_close_and_is_refused_a_wait():
    def as_a_handler_would(ids):
        with pytest.raises(InputError, match="a signal handler cannot wait"):
            predictor.predict([2])
        with pytest.raises(InputError, match="a signal handler cannot wait"):
            predictor.update([2], torch.zeros(1, 12))
        predictor.close()

    with opened(threads=1) as predictor:
        expected = predictor.predict([1])
        watch(predictor, before=as_a_handler_would)
        assert_close(predictor.predict([1]), expected)


def test_a_call_that_is_opening_its_backend_finishes_before_a_close():
    data = typed_graph()
    predictor = opened(typed_sage(data), data, backend="pyg")
    other = next(name for name in data.node_types if name != predictor._engine.node_type)
    background = predictor._engine._process().background
    background.submit(Job((may_end := threading.Event()).wait))
    with ThreadPoolExecutor(2) as pool:
        call = pool.submit(predictor.predict, [1], node_type=other)
        wait_until(lambda: len(background._queue) == 2)
        pool.submit(predictor.close)
        wait_until(lambda: len(background._queue) == 3)
        may_end.set()
    assert len(call.result()) == 1


def test_a_close_that_follows_an_interrupted_one_still_waits():
    def interrupt_the_close(ids):
        wait_until(lambda: len(process.background._running) == 1)
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        wait_until(lambda: len(process.background._queue) == 2)
        time.sleep(0.05)

    predictor = opened(backend="pyg")
    process, seen = predictor._engine._process(), watch(predictor, before=interrupt_the_close)
    predictor._engine.submit([request := Request(np.array([1]))])
    wait_until(lambda: seen)
    with pytest.raises(KeyboardInterrupt):
        predictor.close()
    predictor.close()
    assert len(request.result()) == 1


def test_disjoint_seeds_stay_apart_where_only_new_edges_exceed_the_fanouts():
    data = plain_graph()
    new, fanout = data.num_nodes, int(data.edge_index[1].bincount().max())
    edges = [[*range(3 * fanout), new], [new] * 3 * fanout + [3]]
    added = {"new_nodes": torch.ones(1, 12), "new_edges": edges}
    with opened(data=data, fanouts=[fanout, fanout], sampling="disjoint") as predictor:
        assert_close(predictor.predict([3, new], **added)[:1], predictor.predict([3], **added))


def test_a_callers_thread_runs_only_the_one_compiled_call(monkeypatch):
    """Numba turns Ctrl-C into another error as it returns an array, and compiles under a lock."""
    threads, reach_of = [], fused.reach_of
    monkeypatch.setattr(fused, "_PASS_EDGES", 0)
    monkeypatch.setattr(fused, "_PASS_EDGES_PER_NODE", 0)
    monkeypatch.setattr(
        fused, "reach_of", lambda *given: threads.append(threading.get_ident()) or reach_of(*given)
    )
    with opened() as predictor:
        predictor.predict([1, 2])
    with opened(read_ahead="on", fanouts=[2, 2]) as predictor:
        watch(predictor, before=lambda ids: threads.append(threading.get_ident()))
        predictor.predict([1, 2])
    assert len(threads) == 2
    assert threading.get_ident() not in threads
