"""A user's files may be saved again: between two runs, or under an open Predictor."""

import logging
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch.testing import assert_close
from torch_geometric import nn as pyg

from rgat_bench import IGBH, Predictor, RunError
from rgat_bench.datasets.opening import open_dataset
from rgat_bench.datasets.registry import DataSettings
from rgat_bench.graph import prepared_dataset
from rgat_bench.graph.stores import parts
from tests.users import own_output, plain_graph, sage, typed_graph, typed_sage, write_graphbolt


@contextmanager
def keeping_size_and_time(file):
    before = file.stat()
    yield
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size


@pytest.fixture
def folder():
    folder = write_graphbolt(plain_graph(), "numpy")
    np.save(folder / "weight.npy", np.arange(453, dtype=np.float32))
    metadata = yaml.safe_load((file := folder / "metadata.yaml").read_text())
    weight = {"domain": "edge", "name": "weight", "format": "numpy", "path": "weight.npy"}
    metadata["feature_data"].append(weight)
    file.write_text(yaml.safe_dump(metadata))
    return folder


def contents(folder, prepared="store"):
    options = {"dataset_path": folder, "prepared": prepared, "feature_dtype": "int8"}
    dataset = open_dataset(DataSettings.of(options), self_loops=False)
    (edges,), (weight,) = dataset.graph.adjacency.values(), dataset.attributes
    arrays = edges.edge_index(), dataset.stored_attribute(weight), dataset.features["node"].rows
    return [each.tolist() for each in arrays]


def as_an_earlier_release_left_it():
    for file in Path("store").glob("*/stamps.json"):
        file.unlink()
        os.utime(file.parent, ns=(0, 0))


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("name", ["edges-0.npy", "weight.npy", "x-None.npy"])
def test_other_contents_of_the_same_size_and_time_are_noticed(folder, name, is_old):
    before = contents(folder)
    if is_old:
        as_an_earlier_release_left_it()
    with keeping_size_and_time(file := folder / name):
        np.save(file, np.load(file)[::-1].copy())
    assert before != contents(folder) == contents(folder, "fresh")


def test_another_folder_that_is_moved_into_place_is_noticed(folder):
    other = Path(shutil.copytree(folder, "other"))
    with keeping_size_and_time(file := other / "edges-0.npy"):
        np.save(file, np.load(file)[::-1].copy())
    before = contents(folder)
    folder.rename("old")
    other.rename(folder)
    assert before != contents(folder) == contents(folder, "fresh")


@pytest.mark.parametrize("is_old", [False, True])
def test_a_store_that_is_right_is_compared_once_and_never_rebuilt(
    folder, is_old, caplog, monkeypatch
):
    before = contents(folder)
    if is_old:
        as_an_earlier_release_left_it()
    built = {file: file.stat().st_mtime_ns for file in Path("store").rglob("*.npy")}
    for file in folder.iterdir():
        file.chmod(0o444)
    with caplog.at_level(logging.INFO, "rgat_bench"):
        assert contents(folder) == before
    assert caplog.text.count("is compared with the store") == 3
    for reader in ("edge_digest", "holds_rows"):
        monkeypatch.delattr(parts, reader)
    assert contents(folder) == before
    assert {file: file.stat().st_mtime_ns for file in built} == built


def test_igbhs_edges_are_watched_too(igbh_copy):
    def citations(prepared):
        return next(
            iter(IGBH(igbh_copy, prepared=prepared).graph.adjacency.values())
        ).sources.tolist()

    before = citations("store")
    with keeping_size_and_time(file := igbh_copy / "paper__cites__paper/edge_index.npy"):
        np.save(file, np.load(file) // 2)
    assert before != citations("store") == citations("fresh")


@pytest.mark.parametrize("backend", ["fused", "pyg"])
def test_a_folders_features_are_copied_where_they_fit(folder, backend):
    data, module = plain_graph(), sage()
    with Predictor(
        dataset_path=folder,
        model=module,
        backend=backend,
        device="cpu",
        ignore_edge_attributes=True,
    ) as predictor:
        np.save(folder / "x-None.npy", np.ones((2, 12), np.float32))
        assert_close(predictor.predict(), own_output(module, data.x, data.edge_index))


def test_igbhs_features_are_copied_where_they_fit(igbh_copy):
    with Predictor(igbh_copy, random_weights=True, device="cpu") as predictor:
        before = predictor.predict([1, 2])
        (igbh_copy / "paper/node_feat.npy").write_bytes(b"")
        assert_close(predictor.predict([1, 2]), before)


def test_otherwise_calls_fail_with_the_cause(folder, monkeypatch):
    monkeypatch.setattr(prepared_dataset, "free_memory", lambda: 0)
    file = folder / "x-None.npy"
    with Predictor(
        dataset_path=folder, model=sage(), device="cpu", ignore_edge_attributes=True
    ) as predictor:
        before = predictor.predict([1])
        file.chmod(0o600)
        assert_close(predictor.predict([1]), before)
        np.save(file, np.ones((2, 12), np.float32))
        for ids in ([1], None):
            with pytest.raises(RunError, match=r"x-None\.npy has been written since it was opened"):
                predictor.predict(ids)


class Weighted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.GraphConv(12, 3)

    def forward(self, x, edge_index, edge_weight):
        return self.conv(x, edge_index, edge_weight)


def test_a_saved_graphs_attributes_are_not_read_again():
    data, module = plain_graph(), Weighted()
    data.edge_index = data.edge_index[:, data.edge_index[1] != 7]
    data.edge_weight = torch.rand(data.num_edges)
    expected = own_output(module, data.x, data.edge_index, data.edge_weight)
    torch.save(data, "graph.pt")
    with Predictor("graph.pt", model=module, backend="pyg", device="cpu") as predictor:
        Path("graph.pt").write_bytes(b"")
        assert_close(predictor.predict([7]), expected[7:8])


def test_another_type_is_answered_without_the_file():
    module = typed_sage(data := typed_graph())
    data["item", "to", "user"].stars = torch.rand(data["item", "to", "user"].num_edges)
    torch.save(data, "graph.pt")
    with Predictor(
        "graph.pt", model=module, device="cpu", ignore_edge_attributes=True
    ) as predictor:
        Path("graph.pt").write_bytes(b"")
        expected = module(data.x_dict, data.edge_index_dict)["item"].detach()
        assert_close(predictor.predict(node_type="item"), expected)
