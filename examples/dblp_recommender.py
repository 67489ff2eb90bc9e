"""Trains a recommender of papers for DBLP's authors, and then measures, writes and serves it.

Usage: python examples/dblp_recommender.py FOLDER, where FOLDER is `data/dblp` of the repository
liun-online/HeCo (Wang et al., KDD 2021). It needs the extras `predict` and `serve`, and writes its
files to the working directory.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import torch
from pyarrow.parquet import read_table
from scipy.sparse import load_npz
from torch import nn
from torch_geometric.data import HeteroData
from torch_geometric.metrics import LinkPredRecall
from torch_geometric.nn import GraphSAGE, to_hetero

import rgat_bench

WRITES, WRITTEN_BY = ("author", "writes", "paper"), ("paper", "written_by", "author")


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        metadata = ["author", "paper"], [WRITES, WRITTEN_BY]
        self.encoder = to_hetero(GraphSAGE((-1, -1), 64, 2), metadata)

    def forward(self, x_dict, edge_index_dict, edge_label_index):
        z = self.encoder(x_dict, edge_index_dict)
        authors, papers = edge_label_index
        return (z["author"][authors] * z["paper"][papers]).sum(-1)


def read_dblp(folder):
    """Returns the graph, and the links to train on. Each other link is an edge, or is held out."""
    data = HeteroData()
    for name in ("author", "paper"):
        data[name].x = torch.tensor(load_npz(folder / f"{name[0]}_feat.npz").toarray()).float()
        data[name].key = [f"{name}-{number}" for number in range(len(data[name].x))]
    links = torch.tensor(np.loadtxt(folder / "pa.txt", np.int64).T).flip(0)
    use = torch.rand(links.shape[1])
    data[WRITES].edge_index = links[:, use < 0.6]
    data[WRITTEN_BY].edge_index = data[WRITES].edge_index.flip(0)
    data[WRITES].edge_label_index = links[:, use > 0.9]
    return data, links[:, (use >= 0.6) & (use <= 0.9)]


def trained(data, links):
    """Scores each link against one from the same author to a random paper."""
    model = Recommender()
    model(data.x_dict, data.edge_index_dict, links)  # sets the sizes of the lazy layers
    optimiser = torch.optim.Adam(model.parameters(), lr=0.005)
    for _ in range(100):
        optimiser.zero_grad()
        others = torch.stack([links[0], torch.randint_like(links[1], data["paper"].num_nodes)])
        scores = model(data.x_dict, data.edge_index_dict, torch.cat([links, others], 1))
        true, random = scores.chunk(2)
        nn.functional.softplus(random - true).mean().backward()
        optimiser.step()
    return model.eval().requires_grad_(False)


def plain_top_ten(model, data):
    z = model.encoder(data.x_dict, data.edge_index_dict)
    scores = z["author"] @ z["paper"].T
    scores[tuple(data[WRITES].edge_index)] = -torch.inf
    return scores.topk(10)


def tensor(name, datatype, values):
    return {"name": name, "datatype": datatype, "shape": np.shape(values), "data": values}


def served_to_a_new_author(model, data, features, papers):
    torch.save(data, "dblp.pt")
    torch.save(model.state_dict(), "recommender.pt")
    names, own = [data["paper"].key[paper] for paper in papers], ["newcomer"] * len(papers)
    inputs = [
        tensor("ids", "BYTES", ["newcomer"]),
        tensor("k", "INT64", [10]),
        tensor("new_ids.author", "BYTES", ["newcomer"]),
        tensor("new_nodes.author", "FP32", features.tolist()),
        tensor("new_edges.author__writes__paper", "BYTES", [own, names]),
        tensor("new_edges.paper__written_by__author", "BYTES", [names, own]),
    ]
    command = [sys.executable, "-m", "rgat_bench", "serve", "--port", "0", "--id-attribute", "key"]
    command += [
        "--dataset-path",
        Path("dblp.pt").resolve(),
        "--model-name",
        "dblp_recommender:Recommender",
    ]
    command += ["--model-path", Path("recommender.pt").resolve()]
    here = Path(__file__).parent
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=here) as server:
        try:
            url = next(m[0] for line in server.stderr if (m := re.search(r"http://\S+", line)))
            body = json.dumps({"inputs": inputs}).encode()
            with urlopen(f"{url}/v2/models/model/infer", body) as answer:
                return {each["name"]: each["data"] for each in json.load(answer)["outputs"]}
        finally:
            server.terminate()


def main(folder):
    torch.manual_seed(0)
    data, links = read_dblp(folder)
    model = trained(data, links)
    best = plain_top_ten(model, data)
    (recall := LinkPredRecall(10)).update(best.indices, data[WRITES].edge_label_index)
    print(f"Plain PyG's recall at ten is {recall.compute():.6f}")

    mine = {"dataset": data, "model": model, "recommend": 10}
    print(rgat_bench.run(**mine, accuracy=True))
    print(rgat_bench.run(**mine, time=2))

    table = read_table(rgat_bench.predict(**mine, id_attribute="key", output="top_ten.parquet"))
    difference = (torch.tensor(table["score"].to_numpy()) - best.values.ravel()).abs().max()
    print(f"The file has {len(table)} rows, such as {table.slice(0, 1).to_pylist()[0]}")
    print(f"Its scores differ from plain PyG's by {difference:.1e}")

    features, papers = data["author"].x[:1], [10, 11, 12]
    served = served_to_a_new_author(model, data, features, papers)
    edges = torch.tensor([[data["author"].num_nodes] * len(papers), papers])
    data["author"].x = torch.cat([data["author"].x, features])
    data[WRITES].edge_index = torch.cat([data[WRITES].edge_index, edges], 1)
    data[WRITTEN_BY].edge_index = data[WRITES].edge_index.flip(0)
    difference = (
        (torch.tensor(served["scores"]) - plain_top_ten(model, data).values[-1]).abs().max()
    )
    print(f"A new author is recommended {', '.join(served['targets'])}")
    print(f"Those scores differ from plain PyG's by {difference:.1e}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
