"""The models, the description of their layers, their checkpoints and their training."""
