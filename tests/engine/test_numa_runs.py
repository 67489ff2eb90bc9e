"""Real runs on this machine's two first CPUs, which stand for two NUMA nodes."""

import ctypes
import json
import os
import platform
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from rgat_bench import Predictor, forecast, run, tune
from rgat_bench.analysis.forecasting.result import Effort
from rgat_bench.backends.fused.backend import ON_CPU
from rgat_bench.backends.fused.cpu.backend import FusedCpuBackend
from rgat_bench.engine.resolve import resolve
from rgat_bench.harness.accuracy_log import read_answers
from rgat_bench.host import numa
from rgat_bench.runtime import systems
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.submission.system import describe
from tests.machines import EIGHT_GPUS, TWO_NODES_OF_ONE_CORE, XEON, stand_in
from tests.support import PROGRAM, flags
from tests.users import plain_graph, sage

pytestmark = pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="needs CPUs 0 and 1")
needs_policies = pytest.mark.skipif(bool(numa.obstacle()), reason=f"{numa.obstacle()}")


def workers_of(**options):
    return resolve(RunSettings.of({"device": "cpu"} | options).for_engine()).affinities


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 6),
        ({"accuracy": True, "in_memory": True}, 6),
        ({"scenario": "Server"}, 0),
        ({"scenario": "Server", "workers": "auto"}, 6),
        ({"threads": 2}, 0),
        ({"backend": "static"}, 0),
        ({"backend": "tests.plugins:Plain"}, 0),
        ({"workers": 4}, 4),
    ],
    ids=str,
)
def test_the_default_is_a_worker_for_each_node_unless_something_speaks_against_it(
    monkeypatch, golden, options, count
):
    stand_in(monkeypatch, **XEON)
    assert len(workers_of(**golden.options | options)) == count


def test_a_graph_that_each_worker_would_copy_and_a_predictor_stay_in_one_process(
    monkeypatch, golden
):
    stand_in(monkeypatch, **TWO_NODES_OF_ONE_CORE)
    assert not workers_of(dataset=plain_graph(), model=sage())
    with Predictor(**golden.options, device="cpu") as predictor:
        assert not predictor._engine.choices.has_workers


def test_one_node_is_one_process_even_if_auto_is_asked_for(monkeypatch, golden):
    stand_in(monkeypatch, nodes=[(0, 96, 768)])
    assert not workers_of(**golden.options) + workers_of(**golden.options, workers="auto")


def test_on_cuda_only_an_explicit_auto_uses_every_gpu_and_a_run_names_those_that_are_idle(
    monkeypatch, golden, caplog
):
    stand_in(monkeypatch, **EIGHT_GPUS)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    options = golden.options | {"device": "cuda", "backend": "pyg"}
    for workers, idle in (("auto", {}), (None, {"idle_gpus": "7"}), (6, {"idle_gpus": "2"})):
        choices = resolve(RunSettings.of(options | {"workers": workers}).for_engine())
        assert systems._idle_gpu_facts(choices) == idle
    assert "leaves 7 of 8 GPUs idle; --workers auto" in caplog.text


class Reporting(FusedCpuBackend):
    """Says where its worker runs, and where the features and the weights lie."""

    capabilities = ON_CPU

    def describe(self):
        maps = [line.split() for line in Path("/proc/self/numa_maps").read_text().splitlines()]

        def mapping_at(address):
            return [words for words in maps if int(words[0], 16) <= address][-1][1:3]

        return {
            "cpus": sorted(os.sched_getaffinity(0)),
            "features": mapping_at(self._workload.features["paper"].rows.data_ptr()),
            "weights": mapping_at(self._program.address)[0],
        }


@needs_policies
@pytest.mark.slow
@pytest.mark.parametrize("in_memory", [False, True])
def test_a_workers_policies_show_in_its_numa_maps(monkeypatch, small, in_memory):
    stand_in(monkeypatch, **TWO_NODES_OF_ONE_CORE)
    options = {"workers": "auto", "in_memory": in_memory, "backend": Reporting, "device": "cpu"}
    facts = run(**small, **options, count=64).backend
    assert (facts["cpus"], facts["weights"], facts["workers"]) == ("[0]", "prefer:0", "2")
    assert facts["features"].startswith("['interleave:0")
    assert ("memfd:rgat-bench" if in_memory else "node_feat.npy") in facts["features"]


@pytest.mark.slow
def test_the_default_workers_give_the_answers_of_one_process_and_are_recorded(monkeypatch, small):
    options = small | {"device": "cpu", "accuracy": True, "sampling": "disjoint"}
    options |= {"feature_dtype": "int8", "in_memory": True}
    run(**options, threads=1, output="alone")
    stand_in(monkeypatch, **TWO_NODES_OF_ONE_CORE)
    result = run(**options, output="both")
    assert (result.args["workers"], result.args["threads"]) == ("auto", None)
    assert result.backend["worker_threads"] == "1, 1"
    assert describe(result)["hw_notes"] == "NUMA nodes: 2 of 1 core and 9 GB"
    alone, both = (
        read_answers(Path(name, "mlperf_log_accuracy.json")) for name in ("alone", "both")
    )
    assert sorted(zip(*alone, strict=True)) == sorted(zip(*both, strict=True))


def forbid_memory_policies():
    """Installs what Docker's seccomp profile has: these calls fail with EPERM."""
    load, jump_if_equal, end = 0x20, 0x15, 0x06
    steps = [(load, 0, 0, 0)]
    for number in numa._NUMBERS[platform.machine()].values():
        steps += [(jump_if_equal, 0, 1, number), (end, 0, 0, 0x50001)]
    code = b"".join(struct.pack("HBBI", *step) for step in [*steps, (end, 0, 0, 0x7FFF0000)])
    array = np.frombuffer(code, np.uint8)
    prctl = ctypes.CDLL(None).prctl
    assert not prctl(38, 1, 0, 0, 0)  # no new privileges
    assert not prctl(22, 2, struct.pack("HP", len(code) // 8, array.ctypes.data), 0, 0)


@pytest.mark.slow
def test_a_container_that_forbids_memory_policies_still_runs_and_is_told(monkeypatch, small):
    stand_in(monkeypatch, **TWO_NODES_OF_ONE_CORE)
    command = [*PROGRAM, *flags(small), "--device", "cpu", "--accuracy", "--in-memory"]
    done = subprocess.run(
        command, preexec_fn=forbid_memory_policies, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "--cap-add SYS_NICE" in done.stderr
    facts = json.loads(Path("output/results.json").read_text())["backend"]
    assert (facts["workers"], numa.FORBIDDEN in facts["memory_policy"]) == ("2", True)


@pytest.mark.slow
def test_tune_starts_from_the_nodes_workers_and_tries_one_process(monkeypatch, small):
    stand_in(monkeypatch, **TWO_NODES_OF_ONE_CORE)
    monkeypatch.setattr("rgat_bench.tools.tune._Search._challenge", lambda *_: None)
    monkeypatch.setattr("rgat_bench.tools.tune._TIMED_SHARE", 0)
    tuned = tune(**small, device="cpu", backend="null", budget=1000)
    layouts = [(t.options.get("workers"), t.options.get("threads")) for t in tuned.trials]
    assert (layouts[0], layouts[-1]) == (("auto", None), (None, 2))
    assert run(tuned=tuned.folder, count=64).backend["workers"] == "2"


@pytest.mark.slow
def test_a_quick_forecast_times_the_workers_and_gives_the_disk(monkeypatch):
    effort = Effort(5000, 5000, 32, 1 << 25, 0.01, other_formats=False)
    monkeypatch.setattr("rgat_bench.tools.forecast.QUICK_EFFORT", effort)
    options = {"device": "cpu", "feature_dtype": "int8", "max_batchsize": 16, "disk": "disk"}
    result = forecast(**options, workers=2, quick=True)
    (only,) = result.formats
    assert "2 workers" in result.headline()
    assert only.disk_bytes == pytest.approx(2331e9 + 563e9 + 125e9, rel=0.01)
