"""A reader as a contributor would write one."""

import torch
from torch_geometric.data import HeteroData


def read_shop(path, name):
    """Users have 5 features, items 70 and shops none. A user's class shows only in its items."""
    generator, data = torch.Generator().manual_seed(int((path / "seed").read_text())), HeteroData()
    users, items = torch.arange(120), torch.arange(360)
    data["user"].x, data["user"].y = torch.randn(120, 5, generator=generator), users % 3
    data["user"].train_mask, data["user"].val_mask = users < 60, users // 30 == 2
    data["user"].test_mask = users >= 90
    data["item"].x = torch.rand(360, 70, generator=generator) + 3 * torch.eye(70)[items % 3]
    data["shop/stall"].num_nodes = 4
    data["item", "to", "user"].edge_index = torch.stack([items, items % 120])
    data["user", "to", "item"].edge_index = torch.stack([items % 120, items])
    data["shop/stall", "to", "item"].edge_index = torch.stack([items % 4, items])
    data["user", "knows.well", "user"].edge_index = torch.randint(120, (2, 99), generator=generator)
    return data
