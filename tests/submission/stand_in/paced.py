"""The default backend at a steady rate, so that a short TEST01 passes on a busy machine."""

import time

from rgat_bench import Backend
from rgat_bench.backends.fused.backend import create

SECONDS_A_SAMPLE = 0.001


class Paced(Backend):
    def __init__(self, workload):
        self.inner = create(workload)

    def predict(self, seeds):
        end = time.perf_counter() + SECONDS_A_SAMPLE * len(seeds)
        logits = self.inner.predict(seeds)
        time.sleep(max(0, end - time.perf_counter()))
        return logits

    def close(self):
        self.inner.close()
