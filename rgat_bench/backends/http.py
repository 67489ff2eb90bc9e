"""Declares the flags of `--backend http`, and lets `verify` judge an endpoint as it does a backend.

A run does not come here. It measures an endpoint as a system of its own, with no engine.
"""

import numpy as np

from rgat_bench.backends.base import Backend, Workload
from rgat_bench.backends.capabilities import Capabilities
from rgat_bench.endpoints.client import EndpointClient, HttpOptions, check_url


class HttpBackend(Backend):
    capabilities = Capabilities(
        options=HttpOptions, check=lambda config: check_url(config.options["url"])
    )

    def __init__(self, workload: Workload) -> None:
        self._client = EndpointClient(workload.options)
        self.concurrency = self._client.concurrency

    def predict(self, seeds: np.ndarray) -> np.ndarray:
        return self._client.predict(seeds)

    def close(self) -> None:
        self._client.close()
