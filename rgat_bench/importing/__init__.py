"""Runs a user's own PyG module, and imports it as a network where its layers are recognised."""
