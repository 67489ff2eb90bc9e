"""Runs modules that read what PyG's temporal `NeighborLoader` tells them of their seeds."""
