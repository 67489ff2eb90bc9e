"""Takes one batch through the GPU: it samples, fetches any cold rows from the host, and infers."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
from torch import Tensor

from rgat_bench.backends.fused.cuda.features import BatchFeatures
from rgat_bench.backends.fused.cuda.layers import Layers
from rgat_bench.backends.fused.cuda.sampler import GpuSampler
from rgat_bench.backends.streams import BatchStream


class Pipeline:
    """If the GPU can read every row in place, the host synchronises only once per batch."""

    def __init__(
        self,
        stream: BatchStream,
        sampler: GpuSampler,
        features: BatchFeatures,
        layers: Layers,
        classifier: Callable[[Tensor], Tensor],
    ) -> None:
        self._stream = stream
        self._sampler = sampler
        self._features = features
        self.layers = layers
        self._classifier = classifier
        self._sample: Callable[[], object] = self._launch_sampling
        self._infer: Callable[[], object] = self._launch_layers

    def tune(self, seeds: np.ndarray) -> None:
        """Answers a typical batch, so that the kernels are timed on real work."""
        while self.logits(seeds) is None:
            seeds = seeds[: len(seeds) // 2]
        with self._stream.batch():
            self._sampler.set_seeds(seeds[:0])  # fetching may have overwritten their keys

    def record(self) -> None:
        self._sample = self._stream.recorded(self._launch_sampling)
        self._infer = self._stream.recorded(self._launch_layers)

    def logits(self, seeds: np.ndarray) -> Tensor | None:
        """Returns None if the batch needs more cold rows than the spare rows hold."""
        stream = self._stream
        with ExitStack() as until_finished, stream.batch():
            with stream.stage("sample"):
                self._sampler.set_seeds(seeds)
                self._sample()
            if self._features.fetches:
                with stream.stage("fetch"):
                    if not self._features.fetch():
                        return None
            until_finished.enter_context(self.layers.scratch_lock)
            with stream.stage("infer"):
                self._infer()
                return self._classifier(self.layers.embeddings[: len(seeds)])

    def _launch_sampling(self) -> None:
        self._sampler.sample()
        self.layers.weigh_edges()

    def _launch_layers(self) -> None:
        self._features.locate()
        self.layers.run(self._features.rows)
