"""Trains GATv2 on Tolokers in plain PyG, then measures it and serves it with the fused kernels.

Usage: python examples/tolokers_gat.py FILE, where FILE is `data/tolokers.npz` of the repository
yandex-research/heterophilous-graphs (Platonov et al., ICLR 2023).
"""

import sys

import numpy as np
import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import GATv2Conv
from torch_geometric.utils import to_undirected

import rgat_bench


class GAT(nn.Module):
    def __init__(self, features, width, classes):
        super().__init__()
        self.embed, self.classify = nn.Linear(features, width), nn.Linear(width, classes)
        self.convs = nn.ModuleList(GATv2Conv(width, width // 2, heads=2) for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x, edge_index):
        h = self.embed(x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            h = h + nn.functional.elu(conv(norm(h), edge_index))
        return self.classify(h)


arrays = {name: torch.tensor(array) for name, array in np.load(sys.argv[1]).items()}
x, labels = arrays["node_features"], arrays["node_labels"]
train, test = arrays["train_masks"][0], arrays["test_masks"][0]
data = Data((x - x.mean(0)) / x.std(0), to_undirected(arrays["edges"].T), y=labels, test_mask=test)

torch.manual_seed(0)
model = GAT(data.num_features, 16, 2)
optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0]))  # the second class is the rarer
for _ in range(20):
    optimiser.zero_grad()
    loss(model(data.x, data.edge_index)[train], labels[train]).backward()
    optimiser.step()
logits = model.eval()(data.x, data.edge_index)[test]
margins, is_banned = logits[:, 1] - logits[:, 0], labels[test] == 1
auc = ((margins[is_banned, None] - margins[~is_banned]).sign().double().mean() + 1) / 2
print(f"Plain PyG: {(logits.argmax(1) == labels[test]).sum()} of {test.sum()} are right")
print(f"Its ROC-AUC is {auc:.6f}")

# The rest is rgat-bench. With no fan-outs it keeps every edge, and the samples are the test mask.
print(rgat_bench.run(dataset=data, model=model, accuracy=True))
print(rgat_bench.run(dataset=data, model=model, fanouts=[15, 10], time=3, backend="pyg"))
print(rgat_bench.run(dataset=data, model=model, fanouts=[15, 10], time=3))
with rgat_bench.Predictor(dataset=data, model=model) as predictor:
    print(f"{predictor} differs from PyG by {(predictor.predict(test) - logits).abs().max():.1e}")
