"""What a run refuses, or says, instead of running into trouble."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rgat_bench import InputError, RunError, generate, run
from rgat_bench.cli.text import summarise
from rgat_bench.harness.accuracy_log import read_answers
from rgat_bench.harness.plan import _BYTES_PER_SAMPLE
from rgat_bench.runtime.settings import RunSettings
from tests.support import ROOT, batches


def test_too_many_threads_are_refused_before_any_starts():
    assert RunSettings.of({"threads": 1024}).machine.threads == 1024
    with pytest.raises(InputError, match="--threads 1025"):
        RunSettings.of({"threads": 1025})


@pytest.mark.parametrize("options", [{"count": 64}, {"count": 64, "accuracy": True}])
def test_the_warm_up_is_no_larger_than_the_run(small, options):
    run(**small, backend="tests.plugins:Echo", max_batchsize=2**20, **options)
    assert max(map(len, batches())) == 64


@pytest.mark.slow
def test_a_timed_run_warms_up_on_no_more_than_its_time_allows(small):
    run(**small, backend="tests.plugins:SlowOverEachSample", max_batchsize=2**20, time=0.5)
    assert max(map(len, batches())) < 8192


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feature_dtype": "fp8"}, "cannot do `feature_dtype` fp8"),
        ({"feature_dtype": "fp8", "workers": 1}, "cannot do `feature_dtype` fp8"),
        ({"threads": 1024}, "cores available"),
        ({"backend": "pyg", "dtype": "int8"}, "cannot do `dtype` int8"),
        ({"backend": "static", "dtype": "int8"}, "cannot do `dtype` int8"),
        ({"backend": "null", "feature_dtype": "int8"}, "cannot do `feature_dtype` int8"),
        ({"backend": "static", "model_name": "gcn"}, "cannot run GCN"),
        ({"backend": "poptorch", "device": "ipu", "ipu_replicas": 3}, "power of two"),
    ],
)
def test_an_unsupported_setting_is_refused_before_any_data_is_touched(igbh, options, message):
    with pytest.raises(InputError, match=message):
        run(dataset_path=igbh, prepared="store", random_weights=True, **{"device": "cpu"} | options)
    assert not Path("store").exists()


@pytest.mark.parametrize("workers", [None, 1])
@pytest.mark.parametrize("draws", ["fixed", "fresh"])
@pytest.mark.slow
def test_a_feature_that_is_not_a_number_ends_the_run_and_is_named(igbh_copy, draws, workers):
    authors = np.load(igbh_copy / "author/node_feat.npy", mmap_mode="r+")
    edges = np.load(igbh_copy / "paper__written_by__author/edge_index.npy")
    authors[(busiest := np.bincount(edges[:, 1]).argmax()), 3] = np.nan
    options = {"draws": draws, "workers": workers, "device": "cpu", "accuracy": True}
    with pytest.raises(RunError, match=f"author {busiest} has a feature that is NaN"):
        run(dataset_path="copy", random_weights=True, **options)
    assert not list(Path("output").iterdir())


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda rows: np.vstack([rows[:-1], rows[-1:] + 7e4]), {"feature_dtype": "fp16"}),
        (lambda rows: rows * 1e-8, {"feature_dtype": "fp16"}),
        (lambda rows: rows * 1e-8, {"dtype": "fp16"}),
    ],
)
@pytest.mark.slow
def test_features_that_fp16_cannot_hold_are_refused(igbh_copy, change, options):
    np.save(file := igbh_copy / "author/node_feat.npy", change(np.load(file)))
    common = {"dataset_path": "copy", "random_weights": True, "device": "cpu", "count": 4}
    with pytest.raises(InputError, match="bf16 and fp32 hold them"):
        run(**common, **options)
    assert run(**common, **dict.fromkeys(options, "bf16")).valid


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("AnswersBooleans", "torch.bool"),
        ("HasOneInfiniteLogit", "not finite"),
        ("WantsManyThreads", "concurrency must be 1 to 1,024"),
    ],
)
def test_a_backend_that_breaks_the_contract_is_refused(small, backend, message):
    with pytest.raises((InputError, RunError), match=message):
        run(**small, backend=f"tests.plugins:{backend}", count=10)


def test_a_backend_may_mask_classes_with_minus_infinity(small):
    run(**small, backend="tests.plugins:MasksClasses", accuracy=True)
    assert set(read_answers(Path("output/mlperf_log_accuracy.json"))[1]) == {1}


@pytest.mark.slow
def test_a_stuck_backend_gets_a_warning_that_says_where(small, caplog):
    assert run(**small, backend="tests.plugins:StallsOnce", max_batchsize=2, count=100).valid
    assert "may be stuck. It is in misbehave (" in caplog.text


@pytest.mark.slow
def test_the_summary_says_when_the_machine_was_busy(small):
    command = [sys.executable, "-c", "while True: pass"]
    with subprocess.Popen(command) as other:
        try:
            result = run(**small, backend="tests.plugins:Steady", max_batchsize=1, count=20)
        finally:
            other.kill()
    assert result.other_load > 0
    assert "Busy machine" in summarise(result.model_copy(update={"other_load": 0.5}))
    assert "Busy machine" not in summarise(result.model_copy(update={"other_load": 0.02}))


@pytest.mark.slow
def test_loadgens_records_fit_within_what_the_guard_assumes():
    generate(output="graph", scale=0.003, features=1)
    options = {"dataset_path": "graph", "backend": "null", "max_batchsize": 4096}
    few, many = (run(**options, count=count).peak_memory_bytes for count in (4096, 2_004_096))
    assert 0.5 * _BYTES_PER_SAMPLE < (many - few) / 2e6 < _BYTES_PER_SAMPLE


@pytest.mark.slow
def test_the_compiled_kernels_follow_all_their_source():
    shutil.copytree(ROOT / "rgat_bench", "rgat_bench", ignore=shutil.ignore_patterns("*.nb?"))
    program = (
        "import torch; from rgat_bench.backends.fused.cpu.selection import *;"
        "p = PlainProduct(choose_instruction_set('fp32'), torch.ones(1, 64), torch.ones(1, 64));"
        "p.run(); print(p.sums.item())"
    )

    def product():
        return float(subprocess.check_output([sys.executable, "-c", program]))

    assert product() == 64
    file = Path("rgat_bench/backends/fused/cpu/kernels/products.py")
    file.write_text(file.read_text().replace("total + product)", "total + product + 1)"))
    assert product() == 65
