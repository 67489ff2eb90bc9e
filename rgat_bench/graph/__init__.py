"""A graph and its features in memory, and the stores that hold them."""
