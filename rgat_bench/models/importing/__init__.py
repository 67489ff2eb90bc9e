"""Runs a user's own PyG module, and recognises the stages that the fused kernels can take over."""
