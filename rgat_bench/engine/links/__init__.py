"""Answers requests about links, from the backends that encode the nodes at their ends."""
