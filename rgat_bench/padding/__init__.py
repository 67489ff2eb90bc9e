"""Pads PyG graphs into batches of one fixed shape, for compilers and devices that need it."""
