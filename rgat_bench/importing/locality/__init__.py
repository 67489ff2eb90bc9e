"""Decides, from what a module calls, whether a node's subgraph gives its whole-graph output."""
