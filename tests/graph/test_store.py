import multiprocessing
import os
import shutil
import signal
from collections import namedtuple
from pathlib import Path

import pytest
import torch

from rgat_bench import IGBH, InputError, run, store
from rgat_bench.cli.main import main
from rgat_bench.graph.stores import shared
from rgat_bench.graph.stores.shared import SharedDataset
from rgat_bench.submission.measurements import measurements
from tests.support import assert_same_dataset


@pytest.fixture(autouse=True)
def memory(tmp_path, monkeypatch):
    monkeypatch.setenv("RGAT_BENCH_SHM", str(tmp_path / "shm"))


def stored_files():
    return list(Path("shm").rglob("*.npy"))


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "int8", "fp8"])
def test_a_store_holds_the_dataset_and_outlives_its_files(igbh, igbh_copy, dtype):
    store(action="publish", name="a", dataset_path="copy", feature_dtype=dtype)
    shutil.rmtree("copy")
    assert_same_dataset(SharedDataset("a"), IGBH(igbh, feature_dtype=dtype))


def test_a_run_on_a_store_gives_the_same_answers(small):
    store(action="publish", name="a", dataset_path=small["dataset_path"])
    attached = run(store="a", model_path=small["model_path"], accuracy=True, output="attached")
    run(**small, accuracy=True, output="plain")
    assert Path("attached/accuracy.txt").read_text() == Path("plain/accuracy.txt").read_text()
    assert "the graph is generated" in attached.not_submittable


def test_dropping_frees_the_name_and_spares_those_attached(igbh, capsys):
    assert main(["store", "publish", "a", "--dataset-path", str(igbh)]) == 0
    attached = SharedDataset("a")
    assert main(["store", "publish", "a", "--dataset-path", str(igbh)]) == 2
    assert list(store()) == ["a"]
    assert main(["store", "drop", "a"]) == 0
    assert capsys.readouterr().out.endswith("There are no stores.\n")
    assert not stored_files()
    assert_same_dataset(attached, IGBH(igbh))
    with pytest.raises(InputError, match="no store 'a'"):
        SharedDataset("a")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_publisher_is_cleared_up(igbh):
    def publish():
        torch.set_num_threads(1)
        shared.report_progress = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        store(action="publish", name="a", dataset_path=igbh)

    (process := multiprocessing.get_context("fork").Process(target=publish)).start()
    process.join()
    assert stored_files()
    assert store() == {}
    assert not stored_files()


def test_too_little_memory_says_how_much_is_needed(igbh, monkeypatch):
    _ = IGBH(igbh).graph
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(InputError, match=r"store 'a' needs [\d.]+ kB"):
        store(action="publish", name="a", dataset_path=igbh)
    assert not stored_files()


@pytest.mark.parametrize("name", ["..", "../a", ""])
def test_a_name_cannot_be_a_path(name):
    with pytest.raises(InputError, match="not a store's name"):
        store(action="drop", name=name)


def test_a_run_states_the_stores_own_type_and_makes_no_copy_in_another(small):
    store(action="publish", name="a", dataset_path=small["dataset_path"], feature_dtype="int8")
    options = {"store": "a", "model_path": small["model_path"], "device": "cpu", "count": 10}
    assert measurements(run(**options, backend="pyg"))["input_data_types"] == "int8"
    with pytest.raises(InputError, match="holds int8 features; publish one with"):
        run(**options, feature_dtype="bf16")
