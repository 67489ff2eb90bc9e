"""`predict` writes plain PyG's outputs, and leaves a whole file or the old one."""

import csv
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch_geometric import nn as pyg

import rgat_bench
from rgat_bench import InputError, RunError
from rgat_bench.backends.fused.cpu import backend as fused
from rgat_bench.cli.main import main
from rgat_bench.files.disk import replacing
from rgat_bench.serving import predicting
from rgat_bench.serving.settings import PredictSettings
from tests.users import plain_graph, sage, whole_graph_output, write_graphbolt

parquet = pytest.importorskip("pyarrow.parquet")
AWKWARD = ["=1+1", "+x", "-2", "@a", " =b", "\tc", "'=d", "'e", 'a,"b"\nc', "007", "é", ""]


@pytest.fixture
def mine():
    data = plain_graph()
    data.name = [*AWKWARD, *(f"n{number}" for number in range(len(AWKWARD), 150))]
    data.number = torch.arange(150) * -(2**50)
    return {"dataset": data, "model": sage(), "device": "cpu"}


def expected_of(mine):
    return whole_graph_output(mine["model"], mine["dataset"]).numpy()


@pytest.fixture
def written(monkeypatch):
    """Writes in this process, and in small pieces."""
    monkeypatch.setattr(predicting, "_PIECE_VALUES", 100)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)

    def write(output, **options):
        settings = PredictSettings.of({"output": output, "max_batchsize": 16} | options)
        predicting.write_answers(settings, Path(output).resolve())
        return output

    return write


def test_parquet_has_every_node_under_the_users_ids(mine):
    table = parquet.read_table(
        rgat_bench.predict(**mine, id_attribute="name", output="new/all.parquet")
    )
    assert table.column_names == ["id", "class", "output"]
    assert str(table["output"].type.value_type) == "float"
    assert table["id"].to_pylist() == mine["dataset"].name
    assert table["class"].to_pylist() == expected_of(mine).argmax(1).tolist()
    assert_allclose(table["output"].to_pylist(), expected_of(mine), atol=1e-5)
    assert os.listdir("new") == ["all.parquet"]  # noqa: PTH208


@pytest.mark.parametrize("backend", ["fused", "pyg"])
def test_chosen_nodes_keep_their_order_and_top_k_has_the_best_first(
    mine, written, backend, monkeypatch
):
    monkeypatch.setattr(fused, "_PASS_EDGES", -299)
    ids = np.random.default_rng(0).integers(150, size=200)
    own_ids = mine["dataset"].number[ids]
    options = {"nodes": own_ids, "top_k": 2, "id_attribute": "number", "backend": backend}
    table = parquet.read_table(written("best.parquet", **mine, **options)).to_pydict()
    best = torch.from_numpy(expected_of(mine)[ids]).topk(2)
    assert list(table) == ["id", "class", "classes", "scores"]
    assert table["id"] == mine["dataset"].number[ids].tolist()
    assert table["classes"] == best.indices.tolist()
    assert_allclose(table["scores"], best.values, atol=1e-5)


def test_csv_keeps_ids_as_text_and_every_digit(mine, written):
    with Path(written("all.csv", **mine, id_attribute="name")).open(
        newline="", encoding="utf-8"
    ) as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "class", *(f"output_{n}" for n in range(5))]
    guarded = ["'" + name for name in AWKWARD[:7]]
    assert [row[0] for row in rows] == guarded + mine["dataset"].name[7:]
    exact = np.load(written("all.npy", **mine))
    assert (np.array([row[2:] for row in rows], np.float32) == exact).all()
    assert_allclose(exact, expected_of(mine), atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        (torch.arange(1, 151), [5, 9, 150]),
        (np.arange(150, 0, -1).astype(str), [5, 9, 150]),
        ([f"n{number}" for number in range(150, 0, -1)], ["n5", "n9", "n150"]),
    ],
    ids=["integers", "digits", "text"],
)
@pytest.mark.parametrize("is_file", [False, True])
def test_nodes_are_the_users_own_ids(mine, written, keys, wanted, is_file):
    mine["dataset"].key = keys
    np.save("ids.npy", wanted)
    options = mine | {"id_attribute": "key", "nodes": "ids.npy" if is_file else wanted}
    table = parquet.read_table(written("some.parquet", **options)).to_pydict()
    rows = [np.asarray(keys).astype(str).tolist().index(str(each)) for each in wanted]
    assert list(map(str, table["id"])) == list(map(str, wanted))
    assert_allclose(table["output"], expected_of(mine)[rows], atol=1e-5)


def test_a_mask_and_a_split_need_no_ids_and_an_unknown_id_is_refused(mine, written):
    options, mask = mine | {"id_attribute": "number"}, mine["dataset"].val_mask
    for nodes in (mask, mask.tolist(), "val"):
        table = parquet.read_table(written("some.parquet", **options, nodes=nodes))
        assert table["id"].to_pylist() == mine["dataset"].number[mask].tolist()
    with pytest.raises(InputError, match="has the id '3', and no node has that"):
        written("some.parquet", **options, nodes=[0, 3])


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = pyg.SAGEConv(12, 16), torch.nn.Linear(16, 5)

    def encode(self, x, edge_index):
        return self.conv(x, edge_index)

    def classify(self, x, edge_index):
        return self.head(self.encode(x, edge_index))

    def forward(self, x, edge_index):
        return self.classify(x, edge_index), self.encode(x, edge_index)


@pytest.mark.parametrize(
    ("options", "labels", "has_classes"),
    [
        ({}, None, True),
        ({"method": "classify"}, None, True),
        ({"method": "encode"}, None, False),
        ({"method": "encode", "metric": "accuracy"}, None, True),
        ({"model_output": 1}, None, False),
        ({}, torch.rand(150, 5).round(), False),
        ({"model_output": 0}, torch.rand(150), False),
        ({"model_output": 0}, torch.full([150], -1), True),
        ({"model_output": 0}, torch.full([150], torch.nan), True),
        ({"model_output": 0}, torch.tensor([1]), True),
        ({"model_output": 0}, torch.eye(5).repeat(30, 1), True),
        ({"method": "classify"}, torch.tensor([5, *range(1, 5), *[*range(5)] * 29]), True),
    ],
)
def test_only_classes_have_a_class_and_a_top_k(mine, written, options, labels, has_classes):
    mine["dataset"].y = mine["dataset"].y if labels is None else labels
    options = mine | options | {"model": Encoder()}
    assert (
        "class" in parquet.read_table(written("a.parquet", **options)).column_names
    ) == has_classes
    if not has_classes:
        with pytest.raises(InputError, match="top-k needs two or more outputs that are classes"):
            written("a.parquet", **options, top_k=2)


def test_no_file_of_the_dataset_is_written_over(mine, written, igbh_copy):
    folder = write_graphbolt(mine.pop("dataset"), "csv")
    (folder / "edges-0.npy").unlink()  # the dataset has the CSV in its place
    Path("link.npy").symlink_to(folder / "x-None.npy")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    for output in [*folder.glob("*.npy"), folder / "edges-0.csv", "link.npy"]:
        with pytest.raises(InputError, match="one of the inputs"):
            written(output, **mine, dataset_path=folder)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    for _ in range(2):  # an earlier output beside them is no input
        written(folder / "answers.npy", **mine, dataset_path=folder)
    with pytest.raises(InputError, match="one of the inputs"):
        written(igbh_copy / "paper/node_feat.npy", dataset_path=igbh_copy, random_weights=True)


def test_a_layer_has_no_class_and_sampled_answers_are_the_predictors(mine, written):
    options = mine | {"layer": "convs.0", "fanouts": [2, 2]}
    table = parquet.read_table(written("rows.parquet", **options, nodes="val")).to_pydict()
    with rgat_bench.Predictor(**options, max_batchsize=16) as predictor:
        assert_allclose(table["output"], predictor.predict(mine["dataset"].val_mask), atol=1e-6)
    assert list(table) == ["id", "output"]


def test_the_command_line_writes_r_gats_logits(golden, capsys):
    flags = [f"--{name.replace('_', '-')}={path}" for name, path in golden.options.items()]
    assert (
        main(["predict", *flags, "--nodes", "val", "--output", "val.npy", "--device", "cpu"]) == 0
    )
    assert capsys.readouterr().out == "Wrote val.npy\n"
    assert_allclose(np.load("val.npy"), golden.logits, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "a.txt"}, "must end in .parquet, .csv, .npy"),
        ({"output": "a.npy", "top_k": 2}, "has the outputs alone"),
        ({"layer": "convs.0", "top_k": 2}, "gives no classes"),
        ({"id_attribute": "nom"}, "no attribute 'nom'"),
        ({"id_attribute": "x"}, "an integer or a string for each"),
        ({"backend": "null"}, "computes no outputs"),
    ],
)
def test_what_cannot_be_written_is_refused(mine, written, options, message):
    with pytest.raises(InputError, match=message):
        written(**{"output": "a.csv"} | mine | options)
    assert not list(Path().iterdir())


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setattr("rgat_bench.serving.settings.find_spec", lambda name: None)
    for call in (lambda: rgat_bench.predict(output="a.csv"), rgat_bench.serve):
        with pytest.raises(InputError, match=r"pip install '(pyarrow|aiohttp)>=[\d.]+'"):
            call()


def test_a_failure_in_a_late_piece_leaves_the_old_file(mine, written):
    Path("old.csv").write_text("old")
    mine["dataset"].edge_index = torch.tensor([[0], [1]])
    mine["dataset"].x[140] = torch.nan
    with pytest.raises(RunError, match="node 140 has a feature that is NaN"):
        written("old.csv", **mine)
    assert [file.read_text() for file in Path().iterdir()] == ["old"]


def _die_while_writing(file):
    with replacing(file) as stream:
        stream.write(b"half")
        stream.flush()
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_writer_leaves_nothing_and_a_whole_file_keeps_the_old_permissions(monkeypatch):
    (file := Path("a.npy").resolve()).write_text("old")
    file.chmod(0o600)
    if not (child := os.fork()):
        _die_while_writing(file)
    os.waitpid(child, 0)
    assert [each.read_text() for each in Path().iterdir()] == ["old"]
    for text in (b"new", b"without O_TMPFILE"):
        with replacing(file) as stream:
            stream.write(text)
        assert [each.read_bytes() for each in Path().iterdir()] == [text]
        assert file.stat().st_mode & 0o777 == 0o600
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def test_layers_that_exceed_memory_go_through_scratch_files(mine, written, monkeypatch, caplog):
    for name, value in {
        "_PASS_EDGES": -299,
        "_SURELY_FREE_BYTES": 0,
        "free_memory": lambda: 99,
    }.items():
        monkeypatch.setattr(fused, name, value)
    caplog.set_level("INFO")
    assert_allclose(np.load(written("all.npy", **mine)), expected_of(mine), atol=1e-5)
    assert "scratch files" in caplog.text
    assert [file.name for file in Path().iterdir()] == ["all.npy"]


@pytest.mark.slow
def test_under_a_limit_a_local_module_takes_smaller_batches_and_another_is_refused(mine):
    """A layer of all the nodes' messages would take 0.8 GB."""
    data, ids = plain_graph(nodes=17_000), np.arange(0, 17_000, 4)
    mine |= {"dataset": data, "memory_limit": 1.0, "output": "some.npy", "max_batchsize": 2**20}
    module = pyg.GIN(12, 4096, 2, 5)
    module.convs[0].nn, module.convs[1].nn = torch.nn.Linear(12, 4096), torch.nn.Linear(4096, 5)
    found = np.load(rgat_bench.predict(**mine | {"model": module.eval(), "nodes": ids}))
    assert_allclose(found, whole_graph_output(module, data)[ids], atol=1e-3)
    with pytest.raises(InputError, match=r"must run on the whole graph, because norms\.0"):
        rgat_bench.predict(**mine | {"model": pyg.GraphSAGE(12, 4096, 2, 5, norm="layer_norm")})


@pytest.mark.parametrize(
    "options",
    [{"workers": 1}, {"workers": 1, "ray_address": "local", "fanouts": [2, 2]}],
    ids=["local", "ray"],
)
@pytest.mark.slow
def test_workers_give_the_same_outputs(mine, options):
    options = mine | options | {"layer": "convs.0", "max_batchsize": 16}
    found = np.load(rgat_bench.predict(**options, output="a.npy"))
    alone = {
        name: value for name, value in options.items() if name not in ("workers", "ray_address")
    }
    with rgat_bench.Predictor(**alone) as predictor:
        assert_allclose(found, predictor.predict(), atol=1e-5)
