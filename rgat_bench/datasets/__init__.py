"""The readers of datasets, the generator of random graphs, and downloads."""
