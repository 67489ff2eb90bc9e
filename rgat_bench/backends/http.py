"""Declares the flags of `--backend http`, and lets `verify` judge an endpoint as it does a backend.

A run does not come here. It measures an endpoint as a system of its own, with no engine.
"""

import numpy as np

from rgat_bench.backends.base import Backend, Batch, Workload
from rgat_bench.backends.capabilities import BackendConfig, Capabilities
from rgat_bench.endpoints.client import EndpointClient, HttpOptions, Route
from rgat_bench.endpoints.client_questions import GraphQuestions, Subject
from rgat_bench.errors import InputError


def _check(config: BackendConfig) -> None:
    Route(config.options)


class HttpBackend(Backend):
    capabilities = Capabilities(options=HttpOptions, check=_check, takes_times=True)

    def __init__(self, workload: Workload) -> None:
        if workload.options["requests"]:
            raise InputError("--requests can only be timed, by `run` or `bench`")
        sampler = workload.sampler
        subject = Subject((sampler.seed_type,), workload.own_ids, sampler.graph.clock)
        self._client = EndpointClient(workload.options)
        self._questions = GraphQuestions(self._client, subject)
        self.concurrency = self._client.concurrency

    def predict(self, seeds: np.ndarray) -> np.ndarray:
        return self._questions.predict(seeds)

    def answer_batch(self, batch: Batch) -> np.ndarray:
        return self._questions.predict(batch.ids, batch.times)

    def close(self) -> None:
        self._client.close()
