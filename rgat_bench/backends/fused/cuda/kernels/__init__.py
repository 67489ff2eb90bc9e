"""The Triton kernels. Sums and softmaxes are in fp32, whatever the stored format."""

import os
from pathlib import Path

from rgat_bench.files.folders import cache_folder, is_writable

# Triton compiles nothing unless it can write its cache, and a container's home is often read-only.
if not is_writable(Path(os.environ.get("TRITON_HOME") or Path.home(), ".triton", "cache")):
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "triton"))

# The sums depend on fused multiply-adds for their speed, and Triton 3.10 stops making them unasked.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
