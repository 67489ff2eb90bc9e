"""The engine answers requests, with no LoadGen."""

import gc
import subprocess
import sys
import weakref
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rgat_bench import Capabilities, InputError
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.requests import Request
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.errors import RunError
from tests.plugins import Plain


def test_an_engine_gives_the_references_logits_and_then_closes(golden):
    settings = EngineSettings.of(golden.options | {"device": "cpu", "max_batchsize": 7})
    with closing(Engine.open(settings)) as engine:
        assert_allclose(
            engine.answer(Request(golden.dataset.task.query_nodes)), golden.logits, atol=1e-4
        )
        with pytest.raises(IndexError):
            engine.answer(Request(np.array([10**6])))
        assert len(engine.answer(Request(np.arange(9)))) == 9
        assert [each.kind for each in engine.describe().optimisations] == ["algebra"]
    with pytest.raises(InputError, match="closed"):
        engine.answer(Request(np.arange(2)))


@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_backend_that_is_checked_when_it_opens_must_agree_with_the_plain_model(golden, factor):
    class Checked(Plain):
        capabilities = Capabilities(is_checked_when_opened=True)

        def predict(self, seeds):
            return factor * super().predict(seeds)

    settings = EngineSettings.of(golden.options | {"backend": Checked})
    if factor == 1:
        Engine.open(settings).close()
    else:
        with pytest.raises(InputError, match="differs from the reference model for paper"):
            Engine.open(settings)


@pytest.mark.slow
def test_a_predictor_imports_nothing_of_the_harness(golden):
    program = (
        "import sys, rgat_bench;"
        "rgat_bench.Predictor(sys.argv[1], model_path=sys.argv[2], device='cpu').predict([0]);"
        "print([m for m in sys.modules if 'loadgen' in m or m.startswith('rgat_bench.harness')])"
    )
    command = [sys.executable, "-c", program, *map(str, golden.options.values())]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"


def test_an_answer_with_a_missing_row_is_an_error(golden):
    class DropsARow(Plain):
        def predict(self, seeds):
            return super().predict(seeds)[1:]

    settings = EngineSettings.of(golden.options | {"backend": DropsARow, "device": "cpu"})
    with closing(Engine.open(settings)) as engine, pytest.raises(RunError, match="answered 3 ids"):
        engine.answer(Request(np.arange(3)))


def test_a_calls_answers_are_freed_without_the_garbage_collector(golden):
    outputs = []

    class Watched(Plain):
        def predict(self, seeds):
            output = np.zeros((len(seeds), 2), np.float32)
            outputs.append(weakref.ref(output))
            return output

    gc.disable()
    try:
        settings = EngineSettings.of(golden.options | {"backend": Watched, "device": "cpu"})
        with closing(Engine.open(settings)) as engine:
            for _ in range(5):
                engine.answer(Request(np.arange(3)))
        assert [output() for output in outputs] == [None] * 5
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_closed_engine_that_loadgen_drove_is_freed_without_the_garbage_collector(golden):
    program = """
import gc, sys, threading, weakref
from rgat_bench.engine.engine import Engine
from rgat_bench.harness.load_sweep import offline_rate
from rgat_bench.harness.runner import Runner
from rgat_bench.runtime.confs import read_confs, rules_for
from rgat_bench.runtime.settings import RunSettings

settings = RunSettings.of({"dataset_path": sys.argv[1], "backend": "null"})
engine = Engine.open(settings.for_engine(), owns_process=True)
rules = rules_for(settings, read_confs(settings), len(engine.choices.dataset.task.samples))
gc.disable()
offline_rate(Runner.for_task(engine, engine.choices.scoring()), rules, 0.01)
engine.close()
engine = weakref.ref(engine)
for thread in set(threading.enumerate()) - {threading.current_thread()}:
    thread.join(20)
assert engine() is None
"""
    subprocess.run([sys.executable, "-c", program, golden.options["dataset_path"]], check=True)
