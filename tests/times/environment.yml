# PyG's own sampler with times. conda-forge has no pyg-lib for the torch of the DGL environment.
name: rgat-bench-pyg-lib
channels: [conda-forge]
dependencies:
  - python=3.11
  - pyg-lib=0.4.0=cpu*
  - pytorch=*=cpu*
  - pytorch_geometric=2.7
