"""The graph and feature store, and the readers that fill it."""
