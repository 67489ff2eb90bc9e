"""Batches of one fixed shape, from PyG graphs, for compilers and devices that need them."""
