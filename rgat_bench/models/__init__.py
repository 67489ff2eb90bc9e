"""R-GAT and GCN in plain torch, and their checkpoints."""
