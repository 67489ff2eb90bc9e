"""The default backend, which runs a model's layers in our own kernels."""
