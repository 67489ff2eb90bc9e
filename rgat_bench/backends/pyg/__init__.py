"""The baseline: a user's module as it is, or one of our models in PyG's stock layers."""
