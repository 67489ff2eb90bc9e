import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rgat_bench import Backend, InputError, Predictor, train
from rgat_bench.engine.checking.kernels import require_agreement
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.loading import load_store
from rgat_bench.engine.resolve import resolve
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.errors import KernelError
from tests.plugins import Plain
from tests.support import cpu_and_gpu
from tests.users import assert_own_answer, hashed_ids, plain_graph, sage, whole_graph_output


@cpu_and_gpu
@pytest.mark.parametrize("backend", ["fused", "pyg"])
def test_it_gives_the_references_logits_on_igbh(golden, backend, device):
    with Predictor(**golden.options, backend=backend, device=device, max_batchsize=24) as predictor:
        logits = predictor.predict(golden.dataset.task.query_nodes)
    assert_close(logits, torch.from_numpy(golden.logits), rtol=0, atol=1e-4)


@pytest.mark.parametrize("backend", ["fused", "pyg"])
def test_many_threads_ask_for_any_number_of_ids(backend):
    data, rng = plain_graph(), np.random.default_rng(0)
    expected = whole_graph_output(module := sage(), data)
    requests = [rng.integers(150, size=size) for size in [0, 1, 16, 17, 400] * 8]
    options = {"backend": backend, "device": "cpu", "max_batchsize": 16}
    with (
        Predictor(dataset=data, model=module, **options) as predictor,
        ThreadPoolExecutor(8) as pool,
    ):
        for ids, logits in zip(requests, pool.map(predictor.predict, requests), strict=True):
            assert_close(logits, expected[ids], rtol=0, atol=1e-4)
        assert_close(predictor.predict(data.test_mask), expected[data.test_mask], rtol=0, atol=1e-4)


def test_bad_ids_are_refused_and_a_closed_predictor_says_so():
    closed = []

    class Parity(Backend):
        def __init__(self, workload):
            pass

        def predict(self, seeds):
            return seeds % 2

        def close(self):
            closed.append(self)

    with Predictor(dataset=plain_graph(), model=sage(), backend=Parity, device="cpu") as predictor:
        assert repr(predictor) == "<Predictor: Parity on cpu, fp32, for 150 node ids>"
        for ids, message in [([150], "outside 0 to 149"), ([-1], "node -1"), ([[1]], "list of")]:
            with pytest.raises(InputError, match=message):
                predictor.predict(ids)
        assert predictor.predict([4, 5]).tolist() == [0, 1]
    predictor.close()
    assert len(closed) == 1
    with pytest.raises(InputError, match="closed"):
        predictor.predict([1])


def test_fresh_draws_differ_between_calls_and_repeat_for_a_seed():
    def two_calls():
        with Predictor(dataset=data, model=module, fanouts=[1, 1], draws="fresh") as predictor:
            return torch.stack([predictor.predict(range(50)) for _ in range(2)])

    data, module = plain_graph(), sage()
    first, second = logits = two_calls()
    assert not torch.equal(first, second)
    assert_close(two_calls(), logits)


def test_a_checkpoint_remembers_its_fanouts():
    def logits(**options):
        with Predictor(**mine, model_path="sage.pt", **options) as predictor:
            return predictor.predict(range(150))

    mine = {"dataset": plain_graph(), "model_name": "sage", "device": "cpu"}
    train(**mine, fanouts=[2, 1, 2], epochs=1, output="sage.pt")
    assert torch.equal(logits(), logits(fanouts=[2, 1, 2]))
    assert not torch.equal(logits(), logits(fanouts=[3, 3, 3]))


def _move_to_shared_memory(data):
    data.share_memory_()
    data.x.zero_()


@pytest.mark.parametrize("backend", ["fused", "pyg", Plain])
@pytest.mark.parametrize("change", [lambda data: data.x.add_(1), _move_to_shared_memory])
def test_answers_come_from_the_graph_as_it_was(backend, change):
    expected = whole_graph_output(module := sage(), data := plain_graph())
    with Predictor(dataset=data, model=module, backend=backend, device="cpu") as predictor:
        change(data)
        data.edge_index.zero_()
        assert_close(predictor.predict(range(150)), expected)


@pytest.mark.parametrize("backend", [None, Plain])
def test_integer_features_and_the_whole_graph_are_kept_as_they_were_too(backend):
    for module, data in (hashed_ids(), (sage(norm="layer_norm"), plain_graph())):
        expected = whole_graph_output(module, data)
        with Predictor(dataset=data, model=module, backend=backend, device="cpu") as predictor:
            data.x.add_(1), data.edge_index.zero_()
            assert_close(predictor.predict(range(150)), expected)


@pytest.mark.parametrize("fits", [True, False])
def test_a_file_may_be_saved_again(monkeypatch, fits):
    expected = whole_graph_output(module := sage(), data := plain_graph())
    torch.save(data, "graph.pt")
    if not fits:
        monkeypatch.setattr("rgat_bench.graph.prepared_dataset.free_memory", lambda: 7199)
    with Predictor("graph.pt", model=module, prepared="store", device="cpu") as predictor:
        torch.save(plain_graph(seed=1), "graph.pt")
        assert_close(predictor.predict(range(150)), expected)
    assert bool(list(Path("store").glob("features-fp32-*"))) != fits


def test_a_copy_that_does_not_fit_is_refused_and_a_run_makes_none(monkeypatch):
    mine = {"dataset": (data := plain_graph()), "model": sage(), "device": "cpu"}
    monkeypatch.setattr("rgat_bench.host.limits.free_memory", lambda: 7199)
    with pytest.raises(InputError, match=r"a copy of node's features needs 7\.2 kB"):
        Predictor(**mine)
    Predictor(**mine, feature_dtype="bf16").close()
    store = load_store(resolve(EngineSettings.of(mine), owns_process=True))
    assert store.current.features["node"].rows.data_ptr() == data.x.data_ptr()


def _in_a_fork(job):
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            os._exit(not job())
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("options", [{}, {"backend": "pyg"}, {"norm": "layer_norm"}], ids=str)
def test_it_survives_a_fork(options):
    module, ids = sage(norm=options.get("norm")), np.arange(20_000) % 150
    mine = {"dataset": plain_graph(), "model": module, "backend": options.get("backend")}
    with Predictor(**mine, device="cpu") as predictor:
        before = predictor.predict(ids).numpy()
        assert _in_a_fork(lambda: np.allclose(predictor.predict(ids), before, atol=1e-6))
        assert np.allclose(predictor.predict(ids), before, atol=1e-6)


def test_after_a_fork_a_gpu_is_refused(monkeypatch):
    def is_refused():
        with pytest.raises(InputError, match="CUDA does not survive a fork"):
            return not predictor.predict([0])
        return True

    with Predictor(dataset=plain_graph(), model=sage()) as predictor:
        monkeypatch.setattr("rgat_bench.engine.engine.is_gpu", lambda device: True)
        assert _in_a_fork(is_refused)


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "int8", "feature_dtype": "int8"}, {"backend": "pyg"}], ids=str
)
def test_torchs_default_type_changes_no_answer(golden, options):
    def logits(mine):
        with Predictor(**mine, **options, device="cpu") as predictor:
            return predictor.predict(range(50))

    cases = golden.options, {"dataset": plain_graph(), "model": sage()}
    expected = list(map(logits, cases))
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(list(map(logits, cases)), expected)
        assert_own_answer(sage(), plain_graph(), **{"backend": options.get("backend")})
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_check_of_a_devices_kernels_notices_one_spoilt_row_in_a_full_batch(golden):
    class SpoilsARow(Plain):
        def predict(self, seeds):
            return super().predict(seeds).index_fill(0, torch.tensor(9), torch.nan)

    settings = EngineSettings.of(golden.options | {"backend": SpoilsARow, "device": "cpu"})
    local = Engine(resolve(settings)).backend_for()
    with pytest.raises(KernelError, match="differs from the reference model"):
        require_agreement(local.choices, local.workload, local.backend, 1e-4)
