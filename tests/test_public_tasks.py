"""Models trained in plain PyG on public graphs give PyG's own scores through LoadGen."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data
from torch_geometric.utils import index_to_mask

import rgat_bench
from rgat_bench.datasets.hgb import read_hgb
from rgat_bench.datasets.planetoid import read_planetoid

pytestmark = pytest.mark.slow


def add_masks(data, papers):
    for split in ("train", "test"):
        data[f"{split}_mask"] = index_to_mask(papers[f"{split}_idx"], data.num_nodes)


def scored(data, module, arguments, loss, epochs, **options):
    """Returns our score, and PyG's own outputs and the labels for the test nodes."""
    optimiser = torch.optim.Adam(module.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(epochs):
        optimiser.zero_grad()
        loss(module(*arguments)[data.train_mask], data.y[data.train_mask]).backward()
        optimiser.step()
    result = rgat_bench.run(
        dataset=data, model=module, accuracy=True, device="cpu", backend="fused", **options
    )
    return (
        result.accuracy_results,
        module.eval()(*arguments)[data.test_mask].detach(),
        data.y[data.test_mask],
    )


def test_a_weighted_gcn_predicts_the_next_hours_mentions_on_tennis(shared):
    hours = json.loads((shared / "data/tennis/twitter_tennis_rg17.json").read_text())

    def snapshot(hour):
        now, later = hours[str(hour)], hours[str(hour + 1)]
        x, y = torch.tensor(now["X"]).log1p(), torch.tensor(later["y"]).log1p()
        return Data(
            x,
            torch.tensor(now["edges"]).T,
            y=y[:, None],
            edge_weight=torch.tensor(now["weights"]).float(),
        )

    torch.manual_seed(0)
    batch, module = (
        Batch.from_data_list([snapshot(hour) for hour in range(40, 80)]),
        pyg.GCN(2, 16, 2, 1),
    )
    data = Data(
        batch.x,
        batch.edge_index,
        y=batch.y,
        edge_weight=batch.edge_weight,
        train_mask=batch.batch < 30,
        test_mask=batch.batch >= 30,
    )
    arguments, inputs = (data.x, data.edge_index, data.edge_weight), {"edge_weight": "edge_weight"}
    score, outputs, truth = scored(
        data, module, arguments, functional.mse_loss, 40, model_inputs=inputs
    )
    assert score.mae == pytest.approx(float(functional.l1_loss(outputs, truth)), rel=1e-5)
    assert score.mae < (truth - truth.mean()).abs().mean()


def test_rgcn_with_bases_on_acm(shared):
    typed = read_hgb(shared / "data/acm", "acm").node_type_subgraph(["paper", "author", "subject"])
    torch.manual_seed(0)
    data, papers = typed.to_homogeneous(["x"]), typed["paper"]
    others = data.num_nodes - papers.num_nodes
    data.y = functional.pad(papers.y, (0, others), value=-1)
    add_masks(data, papers)
    layers = [
        pyg.RGCNConv(*sizes, len(typed.edge_types), num_bases=3) for sizes in ((16, 16), (16, 3))
    ]
    call = "x, edge_index, edge_type"
    module = pyg.Sequential(
        call,
        [
            (nn.Linear(1902, 16), "x -> x"),
            (layers[0], f"{call} -> x"),
            nn.ReLU(),
            (layers[1], f"{call} -> x"),
        ],
    )
    score, outputs, truth = scored(
        data, module, (data.x, data.edge_index, data.edge_type), functional.cross_entropy, 20
    )
    assert score.good == (outputs.argmax(1) == truth).sum()
    assert score.accuracy > 0.7  # chance is a third


def test_appnp_on_cora(shared):
    torch.manual_seed(0)
    typed = read_planetoid(shared / "data/planetoid", "cora")
    data = Data(typed["paper"].x, typed.edge_stores[0].edge_index, y=typed["paper"].y)
    add_masks(data, typed["paper"])
    module = pyg.Sequential(
        "x, edge_index",
        [(pyg.MLP([1433, 32, 7], norm=None), "x -> x"), (pyg.APPNP(10, 0.1), "x, edge_index -> x")],
    )
    score, outputs, truth = scored(
        data, module, (data.x, data.edge_index), functional.cross_entropy, 30
    )
    assert score.good == (outputs.argmax(1) == truth).sum()
    assert score.accuracy > 0.75
