"""R-GAT in plain torch, and its checkpoints."""
