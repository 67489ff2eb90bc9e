"""Files that releases wrote. Each folder is a format, and must never be rewritten."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from rgat_bench import IGBH, check, report, run
from rgat_bench.datasets.opening import open_dataset
from rgat_bench.datasets.registry import DataSettings
from rgat_bench.graph.topology import ONLY_RELATION
from tests.support import assert_same_dataset


@pytest.fixture(autouse=True)
def format_1():
    shutil.copytree(Path(__file__).parent / "1", ".", dirs_exist_ok=True)
    for file in Path("igbh").rglob("*"):  # a store notices its sources' times, which git loses
        os.utime(file, ns=(0, 0))


def test_a_prepared_store_opens_whole_and_unchanged():
    before = {file: file.stat().st_mtime_ns for file in Path("prepared").rglob("*")}
    kept, fresh = (IGBH("igbh", feature_dtype="int8", prepared=p) for p in ("prepared", "fresh"))
    assert_same_dataset(kept, fresh)
    assert {file: file.stat().st_mtime_ns for file in Path("prepared").rglob("*")} == before


def test_a_checkpoint_gives_the_answers_that_it_gave():
    run(dataset_path="igbh", model_path="RGAT.pt", accuracy=True, device="cpu")
    assert Path("output/accuracy.txt").read_text() == Path("accuracy.txt").read_text()


def test_results_are_checked_and_reported():
    saved = json.loads(Path("run/results.json").read_text())
    assert any("the graph is generated" in finding.detail for finding in check(path="run"))
    markdown = report(paths="run").with_suffix(".md").read_text().replace(",", "")
    assert f"{saved['performance']['samples_per_second']:g} samples/s" in markdown
    assert all(f"| {stage} |" in markdown for stage in saved["stage_seconds"])


def test_stores_with_balanced_columns_give_the_features_back_and_stay_unchanged(monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "2", "2"))
    monkeypatch.setenv("RGAT_BENCH_SHM", "shared")
    for file in Path("graph").iterdir():
        os.utime(file, ns=(0, 0))
    before, given = (
        {f: f.stat().st_mtime_ns for f in Path().rglob("*")},
        np.load("graph/features.npy"),
    )
    prepared = {"dataset_path": "graph", "feature_dtype": "int8", "prepared": "prepared"}
    for options in prepared, {"store": "years"}:
        (dataset := open_dataset(DataSettings.of(options), self_loops=False)).verify()
        assert (abs(dataset.features["node"].decoded().numpy() - given) < 0.02 * given.std(0)).all()
    assert {file: file.stat().st_mtime_ns for file in Path().rglob("*")} == before


def test_stores_with_edge_data_give_each_edge_its_own_and_stay_unchanged(monkeypatch):
    """An edge's weight is 100 times its source plus its target, and a node's label its id + 0.5."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "2", "2"))
    monkeypatch.setenv("RGAT_BENCH_SHM", "shared")
    for file in Path("weighted").iterdir():
        os.utime(file, ns=(0, 0))
    before = {file: file.stat().st_mtime_ns for file in Path().rglob("*")}
    for options in (
        {"dataset_path": "weighted", "prepared": "prepared-weighted"},
        {"store": "weighted"},
    ):
        (dataset := open_dataset(DataSettings.of(options), self_loops=False)).verify()
        (u, v), (weight,) = dataset.graph.adjacency[ONLY_RELATION].edge_index(), dataset.attributes
        assert len(u) == 30
        assert dataset.stored_attribute(weight).tolist() == (100 * u + v).tolist()
        assert dataset.task.given_labels().ravel().tolist() == [node + 0.5 for node in range(8)]
    assert {file: file.stat().st_mtime_ns for file in Path().rglob("*")} == before
