"""An interrupt at any bytecode, or a fork at any moment, leaves a `Predictor` whole."""

import gc
import itertools
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.data import Data

import rgat_bench
from rgat_bench import InputError, Predictor
from rgat_bench.backends.fused.cpu import batches
from rgat_bench.graph.features import FeatureTable
from tests.support import wait_until
from tests.users import plain_graph, sage, whole_graph_output

PACKAGE = str(Path(rgat_bench.__file__).parent)
NODES, ROWS, EDGES = 150, torch.ones(2, 12), torch.tensor([[150, 151, 3], [3, 150, 151]])
ADDED = {"new_nodes": ROWS, "new_edges": EDGES}


@contextmanager
def interrupted_at(moment):
    """Raises KeyboardInterrupt before this many bytecodes of ours have run on this thread.

    It yields a list that is empty if the block ended first.
    """
    count, raised = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(count) == moment:
            raised.append(True)
            raise KeyboardInterrupt  # which also ends the tracing
        return trace

    earlier = sys.gettrace()
    gc.disable()  # a finalizer would swallow the interrupt
    sys._getframe().f_trace_opcodes = True  # Python 3.12 looks for this as tracing begins
    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            yield raised
    finally:
        sys.settrace(earlier)
        gc.enable()


def agree(found, expected):
    return torch.allclose(found, expected, rtol=0, atol=1e-4)


def grown(x, edge_index):
    return Data(torch.cat([x, ROWS]), torch.cat([edge_index, EDGES], 1))


CALLS = {
    "one id": lambda predictor, x: predictor.predict([3]),
    "new nodes": lambda predictor, x: predictor.predict([3, 151], **ADDED),
    "several batches": lambda predictor, x: predictor.predict(range(40)),
    "update": lambda predictor, x: predictor.update([3, 4], x[3:5]),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("backend", ["fused", "pyg"])
def test_after_an_interrupt_at_any_bytecode_another_thread_gets_right_answers(backend, call):
    data, module = plain_graph(), sage()
    expected = whole_graph_output(module, data)
    options = {"backend": backend, "device": "cpu", "threads": 1, "max_batchsize": 32}
    with (
        Predictor(dataset=data, model=module, **options) as predictor,
        ThreadPoolExecutor(1) as other,
    ):
        CALLS[call](predictor, data.x)
        for moment in itertools.count():
            with interrupted_at(moment) as raised:
                CALLS[call](predictor, data.x)
            if not raised:
                break
            # With one thread, a leaked turn or lock would block either of these.
            other.submit(predictor.update, [0], data.x[:1]).result(20)
            assert agree(other.submit(predictor.predict, [7]).result(20), expected[[7]])
    assert moment > 200


def test_an_interrupt_while_buffers_grow_leaves_no_stale_address(monkeypatch, checked_kernels):
    monkeypatch.setattr(batches, "_OWN_BYTES", 4096)
    data, module = plain_graph(), sage()
    expected = whole_graph_output(module, data)[:8]
    with Predictor(dataset=data, model=module, device="cpu", threads=1) as predictor:
        runner = predictor._engine.backend_for().backend._runner
        (*_, own), (*_, large) = runner._slots._items[0], runner._large_rows._items[0]
        for moment in itertools.count(0, 5):
            for workspace in (own.subgraph, own.rows, large):
                workspace._resize(4096)
            with interrupted_at(moment) as raised:
                predictor.predict(range(8))
            if not raised:
                break
            assert agree(predictor.predict(range(8)), expected)
    assert large.used > 4096


def test_an_interrupted_caller_passes_its_wake_up_on():
    """Callers of one batch wake each other in turn, so each is tried as the first in line."""
    with Predictor(dataset=plain_graph(), model=sage(), device="cpu", backend="pyg") as predictor:
        scheduler = predictor._engine._process().batches

        def first(moment):
            with interrupted_at(moment) as raised:
                predictor.predict([1])
            return raised

        with ThreadPoolExecutor(2) as pool:
            for moment in itertools.count():
                with scheduler._taking:  # so that both wait for the same batch
                    before = len(scheduler._queue)
                    one = pool.submit(first, moment)
                    while not (one.done() or len(scheduler._queue) > before):
                        time.sleep(0)
                    before = len(scheduler._queue)
                    other = pool.submit(predictor.predict, [2])
                    while len(scheduler._queue) == before:
                        time.sleep(0)
                assert len(other.result(20)) == 1
                if not one.result(20):
                    break


def in_a_fork(check):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1]


def test_a_fork_in_the_middle_of_an_update_gives_the_child_all_of_it(monkeypatch):
    data, module, rows = plain_graph(), sage(), torch.randn(NODES, 12)
    expected = whole_graph_output(module, Data(rows, data.edge_index))
    is_half_done, may_go_on, parent = threading.Event(), threading.Event(), os.getpid()

    def in_halves(table, ids, encoded, put=FeatureTable.put):
        put(table, ids[:75], encoded.between(0, 75))
        if os.getpid() == parent:
            is_half_done.set()
            may_go_on.wait()
        put(table, ids, encoded)

    monkeypatch.setattr(FeatureTable, "put", in_halves)
    with (
        Predictor(dataset=data, model=module, device="cpu") as predictor,
        ThreadPoolExecutor(1) as pool,
    ):
        pool.submit(predictor.update, range(NODES), rows)
        is_half_done.wait(20)
        status = in_a_fork(lambda: agree(predictor.predict(), expected))
        may_go_on.set()
    assert status == 0


class Stress:
    """Drives one predictor from many threads. Version `n` has the features `tables[n % 3]`."""

    def __init__(self, module, **options):
        data = plain_graph()
        self.tables = [data.x.clone(), torch.randn(NODES, 12), torch.randn(NODES, 12)]
        self.plain = [whole_graph_output(module, Data(x, data.edge_index)) for x in self.tables]
        self.grown = [whole_graph_output(module, grown(x, data.edge_index)) for x in self.tables]
        self.predictor = Predictor(dataset=data, model=module, device="cpu", **options)
        self.finished = self.begun = self.answered = 0

    def call(self, rng):
        """Says whether all rows are those of one version that was current during the call."""
        is_grown, count = rng.random() < 0.3, rng.choice([1, 1, 1, 2, 5, 16, 70, 400])
        ids = [rng.randrange(NODES + 2 * is_grown) for _ in range(count)]
        first = self.finished
        found = self.predictor.predict(ids, **ADDED if is_grown else {})
        outputs = self.grown if is_grown else self.plain
        self.answered += 1
        return any(agree(found, outputs[n % 3][ids]) for n in range(first, self.begun + 1))

    def keep_calling(self, seed):
        rng = random.Random(seed)
        with pytest.raises(InputError, match="closed"):  # noqa: PT012
            while True:
                if rng.random() < 0.2:
                    with interrupted_at(rng.randrange(900)):
                        assert self.call(rng)
                else:
                    assert self.call(rng)

    def keep_updating(self):
        with pytest.raises(InputError, match="closed"):  # noqa: PT012
            while True:
                self.begun += 1
                self.predictor.update(range(NODES), self.tables[self.begun % 3])
                self.finished += 1
                time.sleep(0.02)

    def is_right_in_a_child(self, rng):
        are_right = [self.call(rng) for _ in range(6)]
        self.finished = self.begun = self.begun + 1
        self.predictor.update(range(NODES), self.tables[self.begun % 3])
        are_right += [self.call(rng) for _ in range(3)]
        self.predictor.close()
        return all(are_right)


@pytest.mark.parametrize(
    ("backend", "make"),
    [
        ("fused", lambda: pyg.GCN(12, 8, 2, 5)),
        ("pyg", sage),
        ("pyg", lambda: sage(norm="layer_norm")),
    ],
    ids=["fused", "pyg", "whole graph"],
)
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_random_calls_updates_interrupts_forks_and_a_close(backend, make, seed):
    torch.manual_seed(seed)
    stress, rng = Stress(make().eval(), backend=backend, max_batchsize=32), random.Random(seed)
    with ThreadPoolExecutor(9) as pool:
        threads = [pool.submit(stress.keep_calling, 8 * seed + n) for n in range(8)]
        threads.append(pool.submit(stress.keep_updating))
        try:
            for _ in range(4):
                for _ in range(10):
                    with interrupted_at(rng.randrange(900)):
                        assert stress.call(rng)
                assert in_a_fork(lambda: stress.is_right_in_a_child(rng)) == 0
            wait_until(lambda: (stress.answered > 200 and stress.finished > 5) or threads[0].done())
        finally:
            stress.predictor.close()
        for thread in threads:
            thread.result(20)
