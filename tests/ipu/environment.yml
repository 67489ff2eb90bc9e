# The Poplar SDK's Python and torch, without the SDK.
name: rgat-bench-ipu-test
channels: [conda-forge]
dependencies:
  - python=3.8
  - pytorch=2.0=cpu_generic*
