"""Trains GraphSAGE under `to_hetero` on DBLP in plain PyG, then measures it and speeds it up.

Usage: python examples/dblp_graphsage.py FOLDER, where FOLDER is `data/dblp` of the repository
liun-online/HeCo (Wang et al., KDD 2021). It needs SciPy.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from scipy.sparse import load_npz
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.transforms import ToUndirected

import rgat_bench

folder, data = Path(sys.argv[1]), HeteroData()
data["author"].x = torch.tensor(load_npz(folder / "a_feat.npz").toarray()).float()
data["paper"].x = torch.tensor(load_npz(folder / "p_feat.npz").toarray()).float()
data["conference"].x = torch.eye(20)
data["author"].y = labels = torch.tensor(np.load(folder / "labels.npy")).long()
for target, file in {"author": "pa.txt", "conference": "pc.txt"}.items():
    data["paper", "to", target].edge_index = torch.tensor(np.loadtxt(folder / file, np.int64).T)
data = ToUndirected()(data)
train, test = (torch.tensor(np.load(folder / f"{n}_60.npy")).long() for n in ("train", "test"))

torch.manual_seed(0)
model = to_hetero(GraphSAGE(-1, 64, num_layers=2, out_channels=4, dropout=0.5), data.metadata())
model(data.x_dict, data.edge_index_dict)  # sets the sizes of the lazy layers
optimiser = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=0.001)
for _ in range(20):
    optimiser.zero_grad()
    logits = model(data.x_dict, data.edge_index_dict)["author"]
    torch.nn.functional.cross_entropy(logits[train], labels[train]).backward()
    optimiser.step()
logits = model.eval()(data.x_dict, data.edge_index_dict)["author"]
print(f"Plain PyG: {(logits.argmax(1) == labels)[test].sum()} of {len(test)} are right")

# The rest is rgat-bench. A fan-out of -1 keeps every edge.
mine = {"dataset": data, "model": model, "node_type": "author", "nodes": test}
print(rgat_bench.run(**mine, fanouts=[-1, -1], accuracy=True))
print(rgat_bench.run(**mine, fanouts=[15, 10], max_batchsize=256, time=3, backend="pyg"))
print(rgat_bench.run(**mine, fanouts=[15, 10], max_batchsize=256, time=3))
