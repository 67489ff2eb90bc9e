"""The Triton kernels. Sums and softmaxes are in fp32, whatever the stored format."""

import os

# The sums depend on fused multiply-adds for their speed, and Triton 3.10 stops making them unasked.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
