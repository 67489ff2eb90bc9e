"""8-bit and 16-bit formats hold real tables, or are refused, and `verify` tells which."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.data import Data

from rgat_bench import IGBH, Backend, InputError, Predictor, prepare, run, store, verify
from rgat_bench.backends.capabilities import Capabilities
from rgat_bench.datasets.opening import open_dataset
from rgat_bench.datasets.registry import DataSettings
from rgat_bench.network.description import ALL_OPERATIONS
from rgat_bench.submission.measurements import declarations
from tests.plugins import Plain
from tests.users import Around, as_if_trained, sage, whole_graph_output, write_graphbolt

pytestmark = pytest.mark.slow

NODES = 1200


@pytest.fixture(autouse=True)
def memory(tmp_path, monkeypatch):
    monkeypatch.setenv("RGAT_BENCH_SHM", str(tmp_path / "shm"))


def places_and_years():
    """A year and a latitude decide the class. The other columns are noise."""
    torch.manual_seed(0)
    x = torch.randn(NODES, 12)
    x[:, 0], x[:, 1] = torch.randint(1990, 2025, [NODES]), 40.7 + 0.05 * x[:, 1]
    data = Data(x, torch.randint(NODES, (2, 3 * NODES)), y=2 * (x[:, 0] > 2007) + (x[:, 1] > 40.7))
    data.train_mask = data.val_mask = data.test_mask = torch.ones(NODES, dtype=torch.bool)
    return data


@pytest.fixture(scope="module")
def trained():
    data = places_and_years()
    module = Around(sage(), nn.BatchNorm1d(12, momentum=0.5))
    optimiser = torch.optim.Adam(module.parameters(), 0.02)
    for _ in range(60):
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(data.x, data.edge_index), data.y).backward()
        optimiser.step()
    return {"dataset": data, "model": module.eval(), "device": "cpu"}


def logits(**options):
    with Predictor(**options) as predictor:
        return predictor.predict(range(NODES))


def assert_keeps_its_accuracy(trained, found, share=0.99):
    data = trained["dataset"]
    outputs = whole_graph_output(trained["model"], data), found
    before, after = ((each.argmax(1) == data.y).float().mean() for each in outputs)
    assert before > 0.95
    assert after >= share * before


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int8"},
        {"feature_dtype": "int8"},
        {"dtype": "int8", "feature_dtype": "int8"},
        {"dtype": "bf16"},
        {"backend": "pyg", "feature_dtype": "int8"},
        {"backend": "pyg", "feature_dtype": "fp8"},
        {"backend": Plain, "feature_dtype": "int8"},
    ],
    ids=str,
)
def test_offset_columns_keep_the_models_accuracy(trained, options):
    assert_keeps_its_accuracy(trained, logits(**trained, **options))


def test_a_run_records_and_declares_balanced_columns(trained):
    result = run(**trained, feature_dtype="int8", count=64)
    assert "column of node is centred" in dict(declarations(result))["Balanced columns"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.SAGEConv(12, 5),
        lambda: pyg.GraphConv(12, 5),
        lambda: pyg.GCNConv(12, 5),
        lambda: pyg.GATConv(12, 3, heads=5, add_self_loops=False),
    ],
)
@pytest.mark.parametrize("senders", [NODES, 20], ids=["aggregated first", "projected first"])
def test_every_aggregator_gives_on_balanced_rows_what_it_gives_on_their_values(make, senders):
    data = places_and_years()
    data.x[:, 0], data.edge_index[0] = data.x[:, 0] / 50, data.edge_index[0] % senders
    mine = {"dataset": data, "feature_dtype": "int8"}
    table = open_dataset(DataSettings.of(mine)).features["node"]
    assert table.columns
    decoded, module = Data(table.read(torch.arange(NODES)), data.edge_index), make()
    assert ((decoded.x - data.x).abs() < 0.03 * data.x.std(0)).all()
    expected = whole_graph_output(module, decoded)
    found = logits(**mine, model=module, backend="fused", device="cpu")
    assert_close(found, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


def test_only_a_store_with_balanced_columns_is_format_2(trained, igbh):
    def format_of(folder):
        return json.loads(Path(folder, "manifest.json").read_text())["format"]

    folder, on_cpu = write_graphbolt(trained["dataset"], "numpy"), {"model": trained["model"]}
    for dtype, number in {"fp32": 1, "int8": 2}.items():
        mine = {"dataset_path": folder, "feature_dtype": dtype, "model_name": "sage"}
        assert format_of(prepare(**mine, prepared=dtype)) == number
        store("publish", dtype, **mine)
        assert format_of(f"shm/{dtype}") == number
        for source in {"dataset_path": folder, "feature_dtype": dtype}, {"store": dtype}:
            assert_keeps_its_accuracy(
                trained, logits(**source, **on_cpu, dtype="int8", device="cpu")
            )
    assert format_of(prepare(igbh, feature_dtype="int8", prepared="igbh")) == 1


def test_igbh_is_never_balanced(igbh_copy):
    rows = np.load(file := igbh_copy / "paper/node_feat.npy")
    rows[:, 0] += 2000
    np.save(file, rows)
    table = IGBH(igbh_copy, feature_dtype="int8").features["paper"]
    assert np.array_equal(table.rows, np.round(rows / table.scales[:, None].numpy()))


class ReadsRows(Plain):
    def predict(self, seeds):
        subgraph, (table,) = self.work.sampler.sample(seeds), self.work.features.values()
        assert table.rows.dtype == torch.int8
        ids = subgraph.nodes["node"]
        with torch.no_grad():
            return self.work.model(
                subgraph, {"node": table.rows[ids] * table.scales[ids, None]}, "node"
            )


def test_a_plugins_rows_and_scales_are_the_features_or_it_is_refused(trained):
    options = {"backend": ReadsRows, "feature_dtype": "int8"}
    with pytest.raises(InputError, match="int8 cannot hold this model's answers"):
        logits(**trained, **options)
    data, module = places_and_years(), sage()  # its answers follow the year alone
    expected = whole_graph_output(module, data)
    found = logits(dataset=data, model=module, device="cpu", **options)
    assert (found - expected).abs().max() < 0.02 * expected.abs().max()


def _fine_detail():
    """The module reads digits that no 8-bit or 16-bit row has."""
    return {"dataset": places_and_years(), "model": Around(sage(), lambda x: (x * 300).sin())}


@pytest.mark.parametrize("options", [{"feature_dtype": "int8"}, {"dtype": "bf16"}], ids=str)
def test_what_cannot_hold_the_answers_is_refused_when_opening(options):
    (name,) = options.values()
    for job in Predictor, run:
        with pytest.raises(InputError, match=f"{name} cannot hold this model's answers"):
            job(**_fine_detail(), **options, device="cpu")
    assert not verify(**_fine_detail(), **options, device="cpu").passed


def test_a_converted_store_is_judged_by_the_rows_that_it_kept():
    mine = _fine_detail()
    store("publish", "mine", dataset=mine["dataset"], feature_dtype="int8", model_name="sage")
    with pytest.raises(InputError, match="int8 cannot hold this model's answers"):
        Predictor(store="mine", model=mine["model"], device="cpu")


def test_verify_passes_what_holds(trained):
    result = verify(**trained, dtype="int8", feature_dtype="int8")
    assert result.passed
    assert result.largest_error > 1e-3


class WrongForSmallRows(Plain):
    def predict(self, seeds):
        output = super().predict(seeds)
        return output.where(output.abs().amax(1, keepdim=True) > 1e3, -output)


def test_one_huge_sample_excuses_no_other():
    data = places_and_years()
    data.x = torch.randn(NODES, 12)
    data.x[:5] *= 1e7
    assert not verify(
        dataset=data, model=sage(), backend=WrongForSmallRows, max_batchsize=NODES
    ).passed


class OnOurDescription(Backend):
    """Runs what we made of the module, as the kernels do."""

    capabilities = Capabilities(operations=ALL_OPERATIONS)

    def __init__(self, workload):
        from rgat_bench.backends.fused.backend import create

        for layer in workload.model.frozen_network().layers:
            layer["node"].bias.add_(1)
        self.inner = create(workload)

    def predict(self, seeds):
        return self.inner.predict(seeds)


def test_verify_judges_by_the_users_module_and_by_the_whole_graph(monkeypatch):
    data = places_and_years()
    data.x = torch.randn(NODES, 12)
    mine = {"dataset": data, "model": as_if_trained(pyg.GCN(12, 8, 2, 5), data), "device": "cpu"}
    assert verify(**mine).passed
    assert not verify(**mine, backend=OnOurDescription).passed


def test_a_format_that_erases_an_output_far_from_zero_is_refused():
    data = places_and_years()
    data.x = torch.randn(NODES, 12)
    module = Around(pyg.GraphSAGE(12, 8, 2, 1, aggr="min"), after=lambda out: 10 * out + 2010)
    with pytest.raises(InputError, match="of how much the outputs differ"):
        Predictor(dataset=data, model=module, device="cpu", dtype="bf16")


def test_verify_passes_the_modules_own_nans_and_rounding():
    data = places_and_years()
    data.x[:, 1] = 48 + 0.002 * torch.randn(NODES)
    norm = nn.BatchNorm1d(12, eps=1e-12, momentum=1)
    mine = {"dataset": data, "device": "cpu", "backend": "pyg"}
    assert verify(**mine, model=as_if_trained(Around(sage(), norm), data)).passed
    data.x[5, 0] = torch.nan
    assert verify(**mine, model=sage()).passed
