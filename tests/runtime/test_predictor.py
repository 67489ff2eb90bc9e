from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rgat_bench import Backend, InputError, Predictor, train
from tests.support import cpu_and_gpu
from tests.users import plain_graph, sage, whole_graph_output


@cpu_and_gpu
@pytest.mark.parametrize("backend", ["fused", "pyg"])
def test_it_gives_the_references_logits_on_igbh(golden, backend, device):
    with Predictor(**golden.options, backend=backend, device=device, max_batchsize=24) as predictor:
        logits = predictor.predict(golden.dataset.query_nodes)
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
