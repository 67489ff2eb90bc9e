"""`fused` on a GPU: Triton kernels from sampling to the last layer, replayed as CUDA graphs."""
