"""Every command that takes a dataset works on the demo when it is given none."""

from pathlib import Path

import numpy as np
import pytest

import rgat_bench
from rgat_bench.cli.main import main
from tests.serving.servers import asking, outputs, serving

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "command",
    [
        "verify",
        "doctor",
        "prepare",
        "tune --budget 1",
        "store publish demo",
        "train --epochs 1 --hidden 8 --output demo.pt",
    ],
)
def test_a_command_needs_no_dataset(command, monkeypatch):
    monkeypatch.setenv("RGAT_BENCH_SHM", "shared")
    assert main(command.split()) == 0


def test_the_demos_log_is_scored_again_and_no_other_log_is_taken_for_the_demos(golden):
    score = rgat_bench.run(accuracy=True, device="cpu").accuracy_results
    log = Path("output/mlperf_log_accuracy.json")
    assert rgat_bench.accuracy(log) == score
    rgat_bench.run(**golden.options, accuracy=True, device="cpu")
    with pytest.raises(rgat_bench.InputError, match="dataset"):
        rgat_bench.accuracy(log)


def test_predict_and_serve_give_the_predictors_answers():
    with rgat_bench.Predictor(device="cpu") as predictor:
        expected = predictor.predict([5])
    written = np.load(rgat_bench.predict(nodes=[5], output="logits.npy", device="cpu"))
    with serving() as server:
        served = outputs(server.ask(body=asking(5)))
    np.testing.assert_allclose([written, served], [expected, expected], atol=1e-5)
