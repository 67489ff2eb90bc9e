"""Weights, features and types follow their edges, wherever the graph is kept or grown."""

import numpy as np
import pytest
import torch
import yaml

import rgat_bench
from rgat_bench import InputError, Predictor
from rgat_bench.graph.stores import parts
from tests.models.known_layers import Chain, assert_near, graph_with_data, trained
from tests.serving.servers import serving, tensor
from tests.users import write_graphbolt

EDGE_DATA = ("edge_weight", "edge_attr", "edge_type")


@pytest.fixture(scope="module")
def case():
    data = graph_with_data()
    return data, *trained(Chain(["weighted GCNConv", "GATConv with features", "RGCNConv"]), data)


def as_graphbolt(data, edge_format):
    folder = write_graphbolt(data, edge_format)
    metadata = yaml.safe_load((folder / "metadata.yaml").read_text())
    for name in EDGE_DATA:
        np.save(folder / f"{name}.npy", data[name].numpy())
        metadata["feature_data"].append(
            {"domain": "edge", "name": name, "format": "numpy", "path": f"{name}.npy"}
        )
    (folder / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    return folder


def every_node(module, **options):
    with Predictor(model=module, device="cpu", backend="fused", **options) as predictor:
        return predictor.predict()


def test_a_graphbolt_folder_is_sorted_in_pieces_and_a_changed_file_is_noticed(case, monkeypatch):
    data, module, expected = case
    monkeypatch.setattr(parts, "_PIECE_BYTES", 2000)
    folder = as_graphbolt(data, "csv")
    assert_near(every_node(module, dataset_path=folder), expected)
    changed = data.clone()
    changed.edge_weight = data.edge_weight.flip(0).contiguous()
    np.save(folder / "edge_weight.npy", changed.edge_weight.numpy())
    assert_near(every_node(module, dataset_path=folder), module(changed).detach())
    np.save(folder / "edge_weight.npy", data.edge_weight[1:].numpy())
    with pytest.raises(
        InputError, match=f"edge_weight has {data.num_edges - 1} rows, for {data.num_edges} edges"
    ):
        every_node(module, dataset_path=folder)


@pytest.mark.slow
def test_a_saved_graph_a_shared_store_and_workers_keep_them(case, monkeypatch, tmp_path):
    data, module, expected = case
    monkeypatch.setenv("RGAT_BENCH_SHM", str(tmp_path / "shared"))
    torch.save(data, "graph.pt")
    assert_near(every_node(module, dataset_path="graph.pt"), expected)
    rgat_bench.store(action="publish", name="mine", dataset_path="graph.pt", model_name="sage")
    assert_near(every_node(module, store="mine"), expected)
    rgat_bench.predict(store="mine", model=module, device="cpu", workers=2, output="out.npy")
    assert_near(torch.tensor(np.load("out.npy")), expected)


def grown(data):
    """Returns a new node's edges and some between old nodes, with the graph that has them."""
    edges = torch.tensor([[300, 20, 47, 300, 7, 33, 5], [20, 300, 300, 300, 7, 47, 20]])
    new = {
        "edge_weight": torch.rand(7),
        "edge_attr": torch.randn(7, 3),
        "edge_type": torch.arange(7) % 4,
    }
    whole, row = data.clone(), torch.randn(1, 12)
    whole.x, whole.edge_index = torch.cat([data.x, row]), torch.cat([data.edge_index, edges], 1)
    whole.update({name: torch.cat([data[name], rows]) for name, rows in new.items()})
    return {"new_nodes": row, "new_edges": edges, "new_attributes": new}, whole


def test_new_edges_bring_their_own(case):
    data, module, expected = case
    additions, whole = grown(data)
    with Predictor(dataset=data, model=module, device="cpu") as predictor:
        assert_near(predictor.predict(**additions), module(whole).detach())
        assert_near(predictor.predict(), expected)
        for wrong, message in [
            ({}, "needs it for each new edge"),
            (additions["new_attributes"] | {"edge_attr": torch.ones(7)}, r"the shape \[7, 3\]"),
            (additions["new_attributes"] | {"edge_type": torch.rand(7)}, "not a finite int64"),
            ({"colour": 1}, "among the attributes that the model reads"),
        ]:
            with pytest.raises(InputError, match=message):
                predictor.predict(**additions | {"new_attributes": wrong})


@pytest.mark.slow
def test_the_server_takes_them(case):
    data, module, _ = case
    additions, whole = grown(data)
    tensors = {
        f"new_attributes.{name}": rows for name, rows in additions.pop("new_attributes").items()
    } | additions
    inputs = [
        tensor(
            name,
            rows.flatten().tolist(),
            "FP32" if rows.is_floating_point() else "INT64",
            list(rows.shape),
        )
        for name, rows in tensors.items()
    ]
    with serving(dataset=data, model=module) as server:
        listed = {each["name"] for each in server.ask("/v2/models/model")[2]["inputs"]}
        answer = server.ask(body={"inputs": [tensor("ids", [300, 20]), *inputs]})[2]
        assert server.ask(body={"inputs": [tensor("ids", [300]), *inputs[1:]]})[0] == 400
    assert listed == {"ids", *tensors}
    assert_near(
        torch.tensor(answer["outputs"][0]["data"]).view(2, -1), module(whole).detach()[[300, 20]]
    )


def test_later_changes_to_the_users_tensors_change_no_answer(case):
    data, module, expected = case
    with Predictor(dataset=(own := data.clone()), model=module, device="cpu") as predictor:
        own.edge_weight.zero_()
        own.edge_attr.zero_()
        assert_near(predictor.predict(), expected)


@pytest.mark.slow
def test_verify_passes_with_and_without_sampling(case):
    data, module, _ = case
    for fanouts in None, [3, 2, 2]:
        assert rgat_bench.verify(dataset=data, model=module, device="cpu", fanouts=fanouts).passed
