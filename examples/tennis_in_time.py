"""Predicts the next hour's mentions on Twitter, from one graph of 120 hours, with no look ahead.

Usage: python examples/tennis_in_time.py FILE, where FILE is `dataset/twitter_tennis_rg17.json` of
the repository benedekrozemberczki/pytorch_geometric_temporal (Béres et al., Applied Network
Science 2018).
"""

import json
import sys
from pathlib import Path

import torch
from torch.nn.functional import l1_loss
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import to_undirected

import rgat_bench

ACCOUNTS, HOURS, FIRST_LATE_HOUR = 1000, 120, 100

file = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
hours = [file[str(hour)] for hour in range(HOURS)]
joined = Batch.from_data_list(
    [Data(torch.tensor(hour["X"]), torch.tensor(hour["edges"]).T) for hour in hours]
)
mentions = torch.tensor([hour["y"] for hour in hours]).view(-1, 1).log1p()

# Each account's node is linked to its node of the next hour, whose features hold the answer.
nodes = torch.arange(joined.num_nodes - ACCOUNTS)
next_hour = torch.stack([nodes, nodes + ACCOUNTS])
data = Data(
    x=torch.cat([joined.x.log1p(), mentions], 1),
    edge_index=to_undirected(torch.cat([joined.edge_index, next_hour], 1)),
    y=mentions.roll(-ACCOUNTS, 0),
    time=joined.batch,
)
late_hours = range(FIRST_LATE_HOUR, HOURS - 1)  # the last hour has no next one
data.test_mask = torch.isin(data.time, torch.tensor(late_hours))


def as_of(hour):
    """Returns the outputs for that hour's nodes, on the graph as it stood then."""
    past = data.subgraph(data.time <= hour)
    return model(past.x, past.edge_index)[past.time == hour]


torch.manual_seed(0)
model = GraphSAGE(data.num_features, 16, num_layers=2, out_channels=1)
optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
for hour in torch.randint(FIRST_LATE_HOUR, [400]):
    optimiser.zero_grad()
    l1_loss(as_of(hour), data.y[data.time == hour]).backward()
    optimiser.step()
model.eval().requires_grad_(False)
outputs = torch.cat([as_of(hour) for hour in late_hours])
truth = data.y[data.test_mask]
print(f"Plain PyG: the mean absolute error is {l1_loss(outputs, truth):.6f}")
print(f"Repeating the last hour gives {l1_loss(mentions[data.test_mask], truth):.6f}")

# The rest is rgat-bench. Each node of the test mask is answered as of its own time.
mine = {"dataset": data, "model": model}
print(rgat_bench.run(**mine, time_attribute="time", accuracy=True))
with rgat_bench.Predictor(**mine, time_attribute="time") as predictor:
    difference = (predictor.predict(data.test_mask) - outputs).abs().max()
    print(f"As of each node's time, it differs from plain PyG's by {difference:.1e}")
    difference = (predictor.predict(data.test_mask, time=HOURS) - outputs).abs().max()
    print(f"With the future in view, it differs from plain PyG's by {difference:.1e}")
