"""The reader of the heterogeneous Illinois Graph Benchmark."""
