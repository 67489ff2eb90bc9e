"""Trains a recommender of papers for DBLP's authors, and writes both types' embeddings to files.

Usage: python examples/dblp_recommender.py FOLDER, where FOLDER is `data/dblp` of the repository
liun-online/HeCo (Wang et al., KDD 2021). It writes its files to the working directory.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from scipy.sparse import load_npz
from torch import nn
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero

import rgat_bench

WRITES, WRITTEN_BY, WIDTH = ("author", "writes", "paper"), ("paper", "written_by", "author"), 32


class Recommender(nn.Module):
    """An author has an embedding of their own, and a paper has its words."""

    def __init__(self, data):
        super().__init__()
        self.authors = nn.Embedding(data["author"].num_nodes, WIDTH)
        self.papers = nn.Linear(data["paper"].num_features, WIDTH)
        self.encoder = to_hetero(GraphSAGE((-1, -1), WIDTH, 2), data.metadata())

    def encode(self, data):
        x = {"author": 0.1 * self.authors.weight, "paper": self.papers(data["paper"].x)}
        return self.encoder(x, data.edge_index_dict)

    def forward(self, data, authors, papers):
        z = self.encode(data)
        return (z["author"][authors] * z["paper"][papers]).sum(-1)


folder, data = Path(sys.argv[1]), HeteroData()
papers, authors = torch.tensor(np.loadtxt(folder / "pa.txt", np.int64).T)
data["paper"].x = torch.tensor(load_npz(folder / "p_feat.npz").toarray()).float()
data["author"].num_nodes = int(authors.max()) + 1

torch.manual_seed(0)
use = torch.rand(len(authors))  # a link carries messages, or is trained on, or is tested on
is_edge, is_tested = use < 0.6, use > 0.9
is_trained = ~is_edge & ~is_tested
data[WRITES].edge_index = torch.stack([authors, papers])[:, is_edge]
data[WRITTEN_BY].edge_index = data[WRITES].edge_index.flip(0)


def margins(chosen):
    """Scores each link against one from the same author to a random paper."""
    pairs = torch.stack([papers[chosen], torch.randint_like(papers[chosen], len(data["paper"].x))])
    true, random = model(data, authors[chosen], pairs)
    return true - random


(model := Recommender(data)).encode(data)  # sets the sizes of the lazy layers
optimiser = torch.optim.Adam(model.parameters(), lr=0.005)
for _ in range(20):
    optimiser.zero_grad()
    nn.functional.softplus(-margins(is_trained)).mean().backward()
    optimiser.step()
model.eval().requires_grad_(False)
print(f"Plain PyG ranks {(margins(is_tested) > 0).float().mean():.0%} of unseen links the higher")

# The rest is rgat-bench, which calls `encode` in place of `forward`.
for name in ("author", "paper"):
    rgat_bench.predict(
        dataset=data, model=model, method="encode", node_type=name, output=f"{name}.npy"
    )
found, own = (
    {name: torch.tensor(np.load(f"{name}.npy")) for name in data.node_types},
    model.encode(data),
)
scores = own["author"] @ own["paper"].T
best = (found["author"] @ found["paper"].T).topk(10).indices
# Papers with equal scores may change places.
same = (scores.gather(1, best) - scores.topk(10).values).abs().amax(1) < 1e-4
print(f"The files give the module's own top ten for {same.sum()} of {len(same)} authors")
