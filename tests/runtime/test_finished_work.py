"""Work that has finished is never lost, and work that was killed leaves nothing for good."""

import errno
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections import namedtuple
from pathlib import Path

import pytest

from rgat_bench import InputError, RunError, generate, run, train
from rgat_bench.files.folders import scratch_folder
from rgat_bench.models.checkpoint import load_checkpoint
from rgat_bench.records.progress import log
from tests.support import PROGRAM, flags

TRAINING = {"output": "model.pt", "hidden": 4, "epochs": 1, "num_classes": 19, "device": "cpu"}


@pytest.fixture(autouse=True)
def temporary_files(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@pytest.fixture
def output_fills_up(monkeypatch):
    def copy(file, folder, copy=shutil.copy2):
        copy(file, folder)
        if file.suffix == ".json":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shutil, "copy2", copy)


def kept_place(failure):
    return Path(re.search(r"is kept in (\S+)$", str(failure.value))[1])


def test_the_logs_survive_an_output_that_fills_up(small, output_fills_up):
    with pytest.raises(RunError, match="No space left") as failure:
        run(**small, backend="null", count=10)
    assert not list(Path("output").iterdir())
    assert "Result is : VALID" in (kept_place(failure) / "mlperf_log_summary.txt").read_text()
    assert (kept_place(failure) / "results.json").exists()


def test_a_backend_may_describe_itself_with_numbers(small):
    assert run(**small, backend="tests.plugins:Numerate", count=10).backend["lanes"] == "4"


def test_the_logs_survive_a_failure_after_the_test(small):
    with pytest.raises(RunError, match="nothing to say") as failure:
        run(**small, backend="tests.plugins:FailsToDescribe", count=10)
    assert "Result is : VALID" in (kept_place(failure) / "mlperf_log_summary.txt").read_text()
    assert not list(Path("output").iterdir())


def test_training_checks_for_space_first(igbh, monkeypatch, caplog):
    train(dataset_path=igbh, **TRAINING | {"output": "first.pt"})  # prepares the dataset
    caplog.set_level("INFO", "rgat_bench")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(InputError, match="the checkpoint needs"):
        train(dataset_path=igbh, **TRAINING)
    assert "Epoch" not in caplog.text


def test_a_file_that_appears_during_training_is_kept_and_so_is_the_model(igbh, monkeypatch, caplog):
    def write_notes(record):
        return "Epoch" not in record.getMessage() or Path("model.pt").write_text("mine")

    caplog.set_level("INFO", "rgat_bench")
    monkeypatch.setattr(log, "filters", [write_notes])
    with pytest.raises(RunError) as failure:
        train(dataset_path=igbh, **TRAINING)
    assert Path("model.pt").read_text() == "mine"
    assert load_checkpoint(kept_place(failure)).shape.hidden == 4


def kill_when(command, has_begun):
    with subprocess.Popen([*PROGRAM, *command], stderr=subprocess.DEVNULL) as program:
        while not has_begun():
            assert program.poll() is None
            time.sleep(0.01)
        program.kill()


@pytest.mark.slow
def test_the_next_generate_removes_what_a_killed_one_left():
    kill_when(["generate", "--output=graph"], lambda: list(Path().rglob("edge_index.npy")))
    generate(output="graph", scale=0.003, features=1)
    assert [path.name for path in Path("graph/tiny").iterdir()] == ["processed"]


@pytest.mark.slow
def test_the_next_job_removes_what_a_killed_tune_left(small, temporary_files):
    # Killed any sooner, it could leave a child that still holds its locks on the way to exec.
    kill_when(["tune", "--backend=tests.plugins:Sleepy", *flags(small)], Path("batches.txt").exists)
    assert list(temporary_files.glob(".rgat-*"))
    run(**small, backend="null", count=10)
    assert not [path for path in temporary_files.iterdir() if "rgat" in path.name]


def test_a_live_jobs_folder_is_left_alone():
    with scratch_folder() as first, scratch_folder():
        assert first.is_dir()
