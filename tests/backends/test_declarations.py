"""What a backend declares is checked before data is touched, and a result is labelled truly."""

import json
import os
from pathlib import Path

import pytest
import torch

from rgat_bench import InputError, run
from rgat_bench.cli.main import main
from rgat_bench.engine.choice import choose_backend
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.host.devices import hide_other_gpus
from tests.support import flags

DECLARED = "tests.plugins:Declared"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "cannot do `dtype` int8; choose from fp32, bf16"),
        ({"feature_dtype": "int8"}, "cannot do `feature_dtype` int8"),
        ({"device": "ipu"}, "cannot do `device` ipu; choose from cpu"),
        ({"answer": -1}, "`answer` -1: Input should be greater"),
        ({"anser": 1}, "has no option `anser`; it takes `answer`, `loud`"),
        ({"pack_seeds": 8}, "`pack_seeds` needs `backend` static or poptorch"),
        ({"backend": None, "answer": 1}, "there is no option `answer`"),
        ({"backend": "tests.plugins:Echo", "answer": 1}, "has no option `answer`"),
        ({"backend": "tests.plugins:TakesThreads"}, "declares `threads`, which every run"),
        ({"backend": "tests.plugins:DiffersByDevice"}, "the same options for every device"),
        ({"backend": "tests.plugins:HasAnAlias"}, "no alias"),
        ({"backend": "tests.plugins:np"}, "does not name a class or a function"),
    ],
)
def test_a_request_is_refused_before_the_dataset_is_looked_for(options, message):
    with pytest.raises(InputError, match=message):
        run(**{"backend": DECLARED, "dataset_path": ".", "random_weights": True} | options)


@pytest.mark.parametrize("workers", [[], pytest.param(["--workers=1"], marks=pytest.mark.slow)])
def test_an_option_is_a_flag_that_reaches_the_backend_and_the_result(small, workers):
    arguments = [*flags(small), *workers, "--backend", DECLARED, "--accuracy", "--dtype=bf16"]
    assert main([*arguments, "--answer", "3", "--loud"]) == 0
    result = json.loads(Path("output/results.json").read_text())
    assert [result["args"][name] for name in ("answer", "loud", "dtype")] == [3, True, "bf16"]
    answers = json.loads(Path("output/mlperf_log_accuracy.json").read_text())
    assert {answer["data"] for answer in answers} == {"0300000000000000"}


def test_help_lists_the_named_backends_options(capsys):
    with pytest.raises(SystemExit):
        main([f"--backend={DECLARED}", "--help"])
    assert "the class to answer with (default: 0)" in capsys.readouterr().out


@pytest.mark.parametrize(("plugin", "label"), [("Echo", "unknown"), ("RequiresItsFormat", "int8")])
def test_a_plugin_that_declares_nothing_is_int8_only_if_it_requires_it(small, plugin, label):
    result = run(**small, backend=f"tests.plugins:{plugin}", dtype="int8", count=10)
    assert result.args["dtype"] == label


def test_a_results_arguments_make_the_same_run_again(small):
    first = run(**small, accuracy=True)
    again = run(**{name: value for name, value in first.args.items() if name != "hot_share"})
    assert (again.args, again.accuracy_results) == (first.args, first.accuracy_results)


@pytest.fixture
def three_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-ab,6")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))


def test_a_numbered_gpu_becomes_the_only_one(three_gpus):
    with pytest.raises(InputError, match="needs GPU number 3, and torch finds 3"):
        hide_other_gpus("cuda:3")
    hide_other_gpus("cuda:1")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-ab"


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({"device": "gpu:1"}, ("fused", "cuda:1", "cuda")),
        ({"model_name": "sage"}, ("pyg", "cuda", "cuda")),
        ({"model_name": "gcn", "backend": "fused"}, ("fused", "cuda", "cuda")),
        ({"sampler": "gpu"}, ("pyg", "cuda", "cuda")),
        ({"model_name": "sage", "device": "cpu"}, ("fused", "cpu", "cpu")),
        ({"backend": DECLARED}, (DECLARED, "cpu", "cpu")),
        ({"backend": "poptorch"}, ("poptorch", "ipu", "ipu")),
    ],
)
def test_the_default_backend_and_device_follow_the_declarations(three_gpus, options, chosen):
    pytest.importorskip("triton")
    name, device, request, _ = choose_backend(EngineSettings.of(options))
    assert (name, device, request.device) == chosen


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "fp8"}, "needs an Ada, Hopper or later GPU"),
        ({"dtype": "int8", "feature_dtype": "fp16"}, "cannot do --feature-dtype fp16; .* int8"),
        ({"dtype": "fp8", "device": "cpu"}, "fused on cpu cannot do --dtype fp8"),
        ({"autotune": True, "device": "cpu"}, "--autotune needs --device cuda"),
        ({"autotune": True, "backend": "pyg"}, "--autotune needs --backend fused"),
        ({"sampler": "gpu", "device": "cpu"}, "--sampler gpu needs --device cuda"),
        ({"sampler": "gpu", "model_name": "gcn"}, "weighs by degree"),
        ({"sampler": "gpu", "fanouts": "-1,5,5"}, "fan-outs of 1 to 256"),
        ({"workers": 2, "shard_features": True, "backend": "pyg"}, "or else --backend fused"),
        ({"workers": 2, "shard_features": True, "device": "cpu"}, "needs --ray-address"),
        ({"ray_address": "local", "shard_features": True, "device": "cuda"}, "on Ray, .* cpu"),
    ],
)
def test_what_an_ampere_card_cannot_do_is_refused(three_gpus, monkeypatch, options, message):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    with pytest.raises(InputError, match=message):
        choose_backend(EngineSettings.of(options))


def test_a_built_in_backends_flag_needs_no_backend_to_be_named(capsys):
    assert main(["--autotune", "--device", "cpu"]) == 2
    assert "--autotune needs --device cuda" in capsys.readouterr().err


def test_the_args_of_a_stored_result_may_leave_other_backends_options_unset(golden):
    assert run(**golden.options, count=8, pack_seeds=None, ipu_simulator=False).valid
