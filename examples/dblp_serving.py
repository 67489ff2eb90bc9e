"""Trains GraphSAGE on DBLP, writes its classes and embeddings, and scores a new author over HTTP.

Usage: python examples/dblp_serving.py FOLDER, where FOLDER is `data/dblp` of the repository
liun-online/HeCo (Wang et al., KDD 2021). It writes its files to the working directory, and needs
`pip install '.[predict,serve]' 'tritonclient[http]'`.
"""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pyarrow.parquet as parquet
import torch
from scipy.sparse import load_npz
from torch import nn
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, SAGEConv

import rgat_bench

WRITTEN_BY, WRITES = ("paper", "written_by", "author"), ("author", "writes", "paper")


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(
            HeteroConv({r: SAGEConv((-1, -1), 32) for r in (WRITTEN_BY, WRITES)}) for _ in range(2)
        )
        self.classify = nn.Linear(32, 4)

    def forward(self, x, edge_index):
        for conv in self.convs:
            x = {name: rows.relu() for name, rows in conv(x, edge_index).items()}
        return self.classify(x["author"])


def read_dblp(folder):
    data = HeteroData()
    for name in ("author", "paper"):
        data[name].x = torch.tensor(load_npz(folder / f"{name[0]}_feat.npz").toarray()).float()
    data["author"].y = torch.tensor(np.load(folder / "labels.npy")).long()
    data["author"].key = [f"author/{number}" for number in range(len(data["author"].x))]
    data[WRITTEN_BY].edge_index = torch.tensor(np.loadtxt(folder / "pa.txt", np.int64).T)
    data[WRITES].edge_index = data[WRITTEN_BY].edge_index.flip(0)
    return data


def trained(data, authors):
    torch.manual_seed(0)
    (model := Classifier())(data.x_dict, data.edge_index_dict)  # sets the sizes of the lazy layers
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=0.001)
    for _ in range(12):
        optimiser.zero_grad()
        logits = model(data.x_dict, data.edge_index_dict)
        nn.functional.cross_entropy(logits[authors], data["author"].y[authors]).backward()
        optimiser.step()
    return model.eval().requires_grad_(False)


@contextmanager
def server():
    """Yields the address once the server is ready, and kills it afterwards."""
    flags = "--dataset-path dblp.pt --model-name dblp_serving:Classifier --model-path state.pt"
    flags += " --id-attribute author=key,paper= --state updates --port 0"
    command = [sys.executable, "-m", "rgat_bench", "serve", *flags.split()]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])
    }
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield next(m[1] for line in process.stderr if (m := re.search(r"http://(\S+)", line)))
        finally:
            process.kill()


def post(address, action, inputs, **more):
    tensors = [
        {"name": name, "datatype": datatype, "shape": np.shape(values), "data": values}
        for name, (datatype, values) in inputs.items()
    ]
    body = json.dumps({"inputs": tensors, **more}).encode()
    with urlopen(f"http://{address}/v2/models/model/{action}", body) as answer:
        return json.load(answer)


def add_a_paper(address, row, edges):
    inputs = {"new_nodes.paper": ("FP32", row.tolist())}
    inputs["new_edges.paper__written_by__author"] = "BYTES", edges
    inputs["new_edges.author__writes__paper"] = "BYTES", edges[::-1]
    print("The server answers the new paper with", post(address, "update", inputs, id="a paper"))


def with_new_node(data, node_type, row, written_by):
    data = data.clone()
    data[node_type].x = torch.cat([data[node_type].x, row])
    for relation, edges in ((WRITTEN_BY, written_by), (WRITES, written_by.flip(0))):
        data[relation].edge_index = torch.cat([data[relation].edge_index, edges], 1)
    return data


def score_over_http(address, row, papers):
    """The new author gets an id of their own, which the edges use. Papers have only numbers."""
    import tritonclient.http as triton

    edges = np.array([papers, ["newcomer"] * len(papers)], str).astype(object)
    newcomer = np.array(["newcomer"], object)
    arrays = {
        "ids": newcomer,
        "new_ids.author": newcomer,
        "new_nodes.author": row.numpy(),
        "new_edges.paper__written_by__author": edges,
        "new_edges.author__writes__paper": edges[::-1],
    }
    inputs = [
        triton.InferInput(
            name, array.shape, "BYTES" if array.dtype == object else "FP32"
        ).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
    return triton.InferenceServerClient(address).infer("model", inputs).as_numpy("output")


def compare(what, found, expected):
    print(f"{what} differ from plain PyG's by {np.abs(found - expected.numpy()).max():.1e}")


def main(folder):
    data = read_dblp(folder)
    model = trained(data, np.load(folder / "train_60.npy"))
    hidden = []
    with model.convs[1].register_forward_hook(lambda *call: hidden.append(call[2]["author"])):
        logits = model(data.x_dict, data.edge_index_dict)
    test = np.load(folder / "test_60.npy")
    print(
        f"Plain PyG: {(logits.argmax(1) == data['author'].y)[test].sum()} of {len(test)} are right"
    )
    torch.save(data, "dblp.pt")
    torch.save(model.state_dict(), "state.pt")

    # Every author's class and embedding, under the user's own ids.
    for file, layer, expected in (("classes", None, logits), ("embeddings", "convs.1", hidden[0])):
        options = {"model": model, "layer": layer, "id_attribute": "key"}
        table = parquet.read_table(
            rgat_bench.predict("dblp.pt", **options, output=f"{file}.parquet")
        )
        assert table["id"].to_pylist() == data["author"].key
        compare(f"The outputs in {file}.parquet", np.stack(table["output"].to_numpy()), expected)

    with server() as address:
        # An author who has just written three papers, for one request.
        row, papers = data["author"].x[:2].amax(0, keepdim=True), [10, 200, 3000]
        grown = with_new_node(data, "author", row, torch.tensor([papers, [len(logits)] * 3]))
        expected = model(grown.x_dict, grown.edge_index_dict)[-1:]
        compare("The new author's outputs", score_over_http(address, row, papers), expected)

        # A paper by the first author, which the server keeps even though it is killed.
        row, paper = data["paper"].x[7:8], data["paper"].num_nodes
        add_a_paper(address, row, [[str(paper)], data["author"].key[:1]])
    with server() as address:
        (found,) = post(address, "infer", {"ids": ("BYTES", data["author"].key[:1])})["outputs"]
    grown = with_new_node(data, "paper", row, torch.tensor([[paper], [0]]))
    expected = model(grown.x_dict, grown.edge_index_dict)[0]
    print(f"The paper moves its author's outputs by {(expected - logits[0]).abs().max():.1e}")
    compare("After a restart, those outputs", found["data"], expected)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
