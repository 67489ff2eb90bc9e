import os
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import HealthCheck, settings

import rgat_bench
from rgat_bench.host import isolation
from rgat_bench.models.checkpoint import load_checkpoint
from tests import forked

SHARED = Path(__file__).parents[2] / "shared"

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are imported
    isolation.subprocess = forked  # CUDA does not survive a fork
    if find_spec("triton"):
        from tests import interpreter

        interpreter.mend()

# A shell's background job ignores Ctrl-C, and so would the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("dgl") and not find_spec("dgl"):
        pytest.skip("needs the DGL environment: make test-dgl")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["RGAT_BENCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def compiled_driver(cache, tmp_path_factory):
    """Its two large parts take ten seconds each, so two processes compile one each for all."""
    if not (worker := os.environ.get("PYTEST_XDIST_WORKER")):
        return
    from numba import float32, int64

    from rgat_bench.backends.fused.cpu import driver, tasks
    from rgat_bench.backends.fused.cpu.kernels.compiling import compile_callback

    signature = *7 * [int64], *2 * [int64[::1]], *3 * [int64], float32[:, ::1]
    parts = {
        "answer": lambda: driver.answer.compile(signature),
        "run_task": lambda: compile_callback(tasks.run_task),
    }
    for name in sorted(parts, reverse=int(worker.removeprefix("gw")) % 2):
        with FileLock(tmp_path_factory.getbasetemp().parent / f"{name}.lock"):
            parts[name]()


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def checked_kernels(monkeypatch):
    """Has the CPU's kernels fail a batch in which they write beyond a buffer."""
    monkeypatch.setenv("RGAT_BENCH_CHECKED", "1")


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip(f"the public data is not at {SHARED}")
    return SHARED


@pytest.fixture(scope="session")
def golden(cache):
    folder = Path(__file__).parent / "golden"
    dataset = rgat_bench.IGBH(folder / "igbh")
    return SimpleNamespace(
        options={"dataset_path": folder / "igbh", "model_path": folder / "RGAT.pt"},
        dataset=dataset,
        model=load_checkpoint(folder / "RGAT.pt").model_for(
            dataset.schema, dataset.task.class_count
        ),
        logits=np.load(folder / "logits.npy"),
    )


@pytest.fixture(scope="session")
def igbh(tmp_path_factory):
    """The `processed` folder of a generated graph of 300 papers."""
    return rgat_bench.generate(output=tmp_path_factory.mktemp("igbh"), scale=0.003, features=8)


@pytest.fixture
def igbh_copy(igbh):
    return Path(shutil.copytree(igbh, "copy/tiny/processed"))


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The options for a generated graph of 2,000 papers, 200 to validate, and a trained model."""
    own = tmp_path_factory.getbasetemp()
    # pytest-xdist gives each process a folder within the run's, where they can share one model.
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "small"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "RGAT.pt").exists():
            rgat_bench.generate(output=folder, scale=0.02, features=32, classes=4, validation=200)
            training = {"hidden": 32, "epochs": 8, "learning_rate": 0.01, "device": "cpu"}
            rgat_bench.train(dataset_path=folder, output=folder / "RGAT.pt", **training)
    return {"dataset_path": folder, "model_path": folder / "RGAT.pt"}


@pytest.fixture
def mlcommons():
    """Runs a script of the mlcommons/inference checkout that MLPERF_INFERENCE names."""
    if not (root := os.environ.get("MLPERF_INFERENCE")):
        pytest.skip("set MLPERF_INFERENCE to a checkout of mlcommons/inference")

    def run_script(folder, *arguments):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=Path(root, folder), capture_output=True, text=True)

    return run_script
