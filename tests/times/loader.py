"""Saves the batches of PyG's own loader: `python loader.py CASES BATCHES`, where pyg-lib is.

The files hold plain dicts, so the two sides need not have the same version of PyG.
"""

import sys

import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import NeighborLoader


def graph_of(stores):
    return (Data if "x" in stores else HeteroData).from_dict(stores)


def only_batch(stores, options):
    loader = NeighborLoader(graph_of(stores), batch_size=len(options["input_time"]), **options)
    (batch,) = loader
    return batch.to_dict()


if __name__ == "__main__":
    cases = torch.load(sys.argv[1])
    torch.save({key: only_batch(*case) for key, case in cases.items()}, sys.argv[2])
