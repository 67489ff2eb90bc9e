"""The host's side of the GPU's path, and each way of falling back, on a stand-in for a card."""

import gc
import json
import os
import pickle
import subprocess
import sys
import traceback
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric import nn as pyg

import rgat_bench
from rgat_bench import InputError, Predictor
from rgat_bench.backends import pinning
from rgat_bench.backends.base import Workload
from rgat_bench.backends.placement import memory_budget
from rgat_bench.engine.checking.kernels import hubs_for
from rgat_bench.graph.topology import Graph, Relation, compress
from rgat_bench.options.pickling import pickled
from tests import forked, stand_in_card
from tests.models.known_layers import Chain, assert_near, graph_with_data, trained
from tests.support import ROOT
from tests.users import Around, plain_graph, sage, whole_graph_output

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or not find_spec("triton"), reason="needs Triton, and no real GPU"
)


@pytest.fixture
def card(monkeypatch):
    """Gives the processes that start from now on a stand-in with these properties."""

    def choose(**properties):
        monkeypatch.setenv(stand_in_card.VARIABLE, json.dumps(properties))

    choose()
    return choose


def _call(function):
    try:
        pickle.loads(function)()
    except BaseException:
        Path("failure").write_text(traceback.format_exc())
        raise


def in_a_users_process(function):
    """Runs the function in a process of its own, as a user's script that finds the stand-in."""
    (process := forked.started(_call, pickled(function))).join()
    assert not process.exitcode, Path("failure").read_text()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Has the options of a run of R-GAT that is small enough for Triton's interpreter."""
    folder, data = tmp_path_factory.mktemp("tiny"), plain_graph(nodes=12)
    rgat_bench.train(
        dataset=data,
        output=folder / "model.pt",
        hidden=16,
        heads=1,
        fanouts=[3],
        epochs=1,
        device="cpu",
    )
    return {
        "dataset": data,
        "model_path": folder / "model.pt",
        "max_batchsize": 4,
        "accuracy": True,
    }


def answers():
    return sorted(
        (each["qsl_idx"], each["data"])
        for each in json.loads(Path("output/mlperf_log_accuracy.json").read_text())
    )


@pytest.mark.slow
def test_a_default_run_checks_the_kernels_and_uses_them(card, tiny):
    rgat_bench.run(**tiny, device="cpu")
    expected, result = answers(), rgat_bench.run(**tiny)
    assert (result.runtime, result.args["device"], result.fallback_reason) == (
        "fused",
        "cuda",
        None,
    )
    assert result.system["gpu"] == stand_in_card.NAME
    assert answers() == expected


FAILURES = {
    "needs an Ampere or later GPU": {"capability": [7, 5]},
    "this torch is for ROCm": {"rocm": "6.4"},
    "needs Triton, which": {"triton": "absent"},
    "or later, and finds 3.1.0": {"triton": "3.1.0"},
    "Failed to find C compiler": {"trouble": "no compiler"},
    "the inner kernel's own error": {"trouble": "nested error"},
    "differs from the reference model for node": {"trouble": "wrong answers"},
    "an illegal memory access": {"trouble": "fault"},
    "killed by SIGABRT": {"trouble": "crash"},
}


@pytest.mark.parametrize(
    "cause", [pytest.param(c, marks=() if "illegal" in c else pytest.mark.slow) for c in FAILURES]
)
def test_a_default_run_goes_on_with_pyg_and_says_why(card, tiny, cause, caplog):
    rgat_bench.run(**tiny, device="cpu")
    expected = answers()
    card(**FAILURES[cause])
    result = rgat_bench.run(**tiny)
    assert (result.runtime, result.args["device"]) == ("pyg", "cuda")
    assert cause in json.loads(Path("output/results.json").read_text())["fallback_reason"]
    assert caplog.text.count(cause) == 1
    assert answers() == expected
    with pytest.raises(InputError, match=f"{cause}.*; `backend` pyg"):
        rgat_bench.run(**tiny, backend="fused")


def test_a_predictor_opens_on_the_first_gpu_whichever_the_caller_has_selected(card, tiny):
    def script():
        selected, seen = [1], []

        @contextmanager
        def device(number):
            selected.append(number)
            yield
            selected.pop()

        class Notes(rgat_bench.Backend):
            def __init__(self, workload):
                seen.append(selected[-1])

            def predict(self, seeds):
                return seeds % 2

        vars(torch.cuda).update(is_initialized=lambda: True, device=device)
        Predictor(dataset=tiny["dataset"], model_path=tiny["model_path"], backend=Notes).close()
        assert (seen, selected) == ([0], [1])

    in_a_users_process(script)


@pytest.mark.slow
def test_triton_gets_a_cache_where_the_home_is_read_only():
    Path("home").touch()
    program = (
        "import rgat_bench.backends.fused.cuda.kernels; from triton.runtime import cache;"
        "cache.get_cache_manager('00').put('text', 'kernel.ptx', binary=False)"
    )
    variables = os.environ | {"HOME": str(Path("home").absolute()), "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", program], env=variables, check=True)
    assert list(Path(os.environ["RGAT_BENCH_CACHE"]).rglob("kernel.ptx"))


@pytest.mark.slow
def test_workers_are_started_again_on_pyg(card, tiny):
    card(trouble="crash")
    result = rgat_bench.run(**tiny, workers=1)
    assert (result.runtime, result.accuracy_results.total) == ("pyg", 4)
    assert "worker 0" in result.fallback_reason


@pytest.mark.slow
@pytest.mark.parametrize("failure", [{"capability": [7, 5]}, {"trouble": "no compiler"}])
def test_what_must_not_measure_another_backend_is_refused(card, tiny, failure, golden, monkeypatch):
    card(**failure)
    # The ceilings' products would take minutes on the stand-in.
    monkeypatch.setattr(
        import_module("rgat_bench.tools.bench"), "call_isolated", lambda *_: (None, None)
    )
    cause, workload = "Ampere|C compiler", {name: tiny[name] for name in ("dataset", "model_path")}
    with pytest.raises(InputError, match=f"({cause}).*, and pyg cannot take over: .*int8"):
        rgat_bench.run(**tiny, dtype="int8")
    for job in (
        lambda: rgat_bench.bench(**workload, backends=["fused", "pyg"], batch_sizes=[4], time=0.1),
        lambda: rgat_bench.compare(**workload, max_batchsize=4, new="--dtype fp16"),
        lambda: rgat_bench.submit(
            **golden.options, submitter="us", division="open", max_batchsize=4
        ),
    ):
        with pytest.raises(InputError, match=f"({cause}).*; `backend` pyg"):
            job()


@pytest.mark.slow
def test_fanouts_beyond_the_gpus_sampler_go_to_pyg(card, tiny):
    assert "fan-outs of 1 to 256" in rgat_bench.run(**tiny, fanouts=[257]).fallback_reason


@pytest.mark.slow
@pytest.mark.parametrize("trouble", [None, "wrong answers", "fault"])
def test_a_predictor_in_inference_mode_falls_back_unless_cuda_is_not_finite(card, tiny, trouble):
    options = {name: value for name, value in tiny.items() if name != "accuracy"}
    card(trouble=trouble)

    @torch.inference_mode()
    def script():
        if trouble == "fault":
            with pytest.raises(InputError, match="cannot go on after a fault; in a new process"):
                Predictor(**options)
            return
        with Predictor(**options) as on_card, Predictor(**options, device="cpu") as on_cpu:
            assert (on_card.backend, bool(on_card.fallback_reason)) == (
                ("pyg", True) if trouble else ("fused", False)
            )
            assert_near(on_card.predict([3, 0, 3]), on_cpu.predict([3, 0, 3]))
        assert set(stand_in_card.state.capture_modes) == {"thread_local"}

    in_a_users_process(lambda: script())


@pytest.mark.slow
def test_a_module_and_a_graph_on_a_card_are_copied_through_the_host(card):
    def script():
        data, module = graph_with_data(), Chain(["weighted GCNConv", "GATv2Conv with features"])
        expected = trained(module, data)[1]
        for given in module.cuda(), data.cuda():
            assert b"place" not in pickled(given)  # the stand-in's label of the card's memory
        with Predictor(dataset=data, model=module) as predictor:
            assert predictor.backend == "pyg"
            assert_near(predictor.predict([20, 5, 20]), expected[[20, 5, 20]])
            assert_near(predictor.predict(), expected)

    in_a_users_process(script)


@pytest.mark.slow
def test_the_gpus_sampler_answers_a_repeated_seed(card):
    def script():
        data, ids = plain_graph(nodes=20), [3, 0, 3, 0]  # both have self-loops
        for module in pyg.GAT(12, 8, 1, 5).eval(), Around(sage(aggr="min")).eval():
            options = {
                "sampler": "gpu",
                "fanouts": [32] * (1 + isinstance(module, Around)),
                "max_batchsize": 4,
            }
            with Predictor(dataset=data, model=module, **options) as predictor:
                assert_near(predictor.predict(ids), whole_graph_output(module, data)[ids])

    in_a_users_process(script)


def test_memory_is_pinned_in_pieces_and_counted_without_torchs_cache(card):
    def script():
        pinning._PIECE_BYTES, values = 8192, np.arange(2500)
        view = pinning.pinned_copy(values, "a test")[1:]
        gc.collect()
        assert list(stand_in_card.state.registered.values()) == [8192, 8192, 3616]
        assert view.tolist() == values[1:].tolist()
        del view
        assert not stand_in_card.state.registered
        stand_in_card.state.cached_bytes = stand_in_card.MEMORY // 2
        assert (
            memory_budget(Workload(sampler=None, features={}, model=None, device="cuda"))
            > 0.8 * stand_in_card.MEMORY
        )

    in_a_users_process(script)


def test_the_stand_in_refuses_what_cuda_would(card):
    def script():
        from rgat_bench.backends.fused.cuda.kernels.products import project

        on_card = torch.ones(2, device="cuda")
        for mistake in (
            lambda: on_card + torch.ones(2),
            on_card.numpy,
            lambda: project[1,](torch.ones(2)),
        ):
            with pytest.raises(Exception, match=r"same device|to numpy|pageable"):
                mistake()
        with (
            torch.cuda.graph(torch.cuda.CUDAGraph()),
            pytest.raises(RuntimeError, match="during a capture"),
        ):
            on_card.tolist()

    in_a_users_process(script)


def test_the_check_has_the_largest_hub_and_a_seed_beside_another_types():
    cites, about = Relation("paper", "cites", "paper"), Relation("paper", "about", "topic")
    edges = {
        cites: compress([([0, 1, 2], [3, 3, 1])], 5),
        about: compress([([4, 2, 3], [1, 1, 1])], 2),
    }
    assert hubs_for(Graph({"paper": 5, "topic": 2}, edges), "paper") == [3, 2]
