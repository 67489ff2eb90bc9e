"""R-GAT on inputs of one fixed shape: the `static` and `poptorch` backends."""
