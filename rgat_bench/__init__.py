"""MLPerf Inference harness for R-GAT. `__init__.pyi` lists the whole public API."""

import lazy_loader

__version__ = "0.4.0"
# Each name is imported on first use, so that `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
