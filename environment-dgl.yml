# DGL on a CPU. conda-forge builds it for no newer torch, and it imports with no newer torchdata.
name: rgat-bench-dgl
channels: [conda-forge]
dependencies:
  - python=3.11
  - dgl=2.3.0
  - pytorch=2.3.1=cpu_mkl*
  - numpy=1.26
  - pytorch_sparse
  - pip
  - pip:
      - torchdata==0.7.1
      - -e .
