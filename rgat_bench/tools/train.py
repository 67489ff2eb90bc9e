"""The `train` job: R-GAT in mini-batches, on the sampler that runs use."""

import copy
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from rgat_bench.datasets.catalog import open_dataset
from rgat_bench.datasets.dataset import Dataset
from rgat_bench.errors import InputError, RunError, writing
from rgat_bench.models.checkpoint import save_checkpoint
from rgat_bench.models.rgat import RGAT, Shape, random_rgat
from rgat_bench.progress import log, report_progress
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.tools.devices import choose_device
from rgat_bench.tools.settings import TrainSettings


def train(**options: Any) -> float:
    """Saves the epoch that is best on the validation nodes, and returns its accuracy there."""
    settings = TrainSettings.of(options)
    _check(settings)
    device, dataset = choose_device(settings.device), open_dataset(settings)
    trainer = _Trainer(settings, dataset, device)
    best, best_model = -1.0, trainer.model
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        for epoch in range(settings.epochs):
            loss, accuracy = trainer.fit(epoch), trainer.validate()
            log.info("Epoch %d: loss %.4f, validation %.2f%%", epoch + 1, loss, 100 * accuracy)
            if accuracy > best:
                best, best_model = accuracy, copy.deepcopy(trainer.model)
    save_checkpoint(best_model, settings.output)
    return best


def _check(settings: TrainSettings) -> None:
    if settings.hidden % settings.heads:
        raise InputError(
            f"--hidden {settings.hidden} is not a multiple of --heads {settings.heads}"
        )
    if settings.output.exists():
        raise InputError(f"{settings.output} already exists; choose another --output")
    with writing(settings.output):
        settings.output.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=settings.output.parent).close()


class _Trainer:
    def __init__(self, settings: TrainSettings, dataset: Dataset, device: str) -> None:
        self._settings, self._dataset, self._device = settings, dataset, device
        self._rng = np.random.default_rng(settings.seed)
        self._sampler = NeighbourSampler(dataset.graph, dataset.seed_type, settings.fanouts)
        names = [relation.name for relation in dataset.graph.adjacency]
        sizes = settings.hidden, settings.heads, len(settings.fanouts)
        shape = Shape(dataset.feature_width, dataset.class_count, *sizes)
        self.model: RGAT = random_rgat(names, shape, settings.seed).to(device)
        self._optimiser = torch.optim.Adam(
            self.model.parameters(), settings.learning_rate, weight_decay=settings.weight_decay
        )
        self._start = time.perf_counter()

    def fit(self, epoch: int) -> float:
        """One pass over the training nodes. Returns the mean loss."""
        self.model.train()
        nodes, seen, total = self._rng.permutation(self._dataset.train_nodes), 0, 0.0
        for seeds in self._batches(nodes):
            sampler = replace(self._sampler, seed=int(self._rng.integers(2**62)))
            loss = cross_entropy(*self._logits_and_labels(sampler, seeds))
            if not math.isfinite(value := loss.item()):
                raise RunError("the loss is not finite: lower --learning-rate")
            self._optimiser.zero_grad()
            loss.backward()
            self._optimiser.step()
            seen, total = seen + len(seeds), total + value * len(seeds)
            done = (epoch + seen / len(nodes)) / self._settings.epochs
            report_progress("Training", done, (time.perf_counter() - self._start) * (1 / done - 1))
        return total / seen

    @torch.no_grad()
    def validate(self) -> float:
        self.model.eval()
        nodes, good = self._dataset.validation_nodes, 0
        for seeds in self._batches(nodes):
            logits, labels = self._logits_and_labels(self._sampler, seeds)
            good += int((logits.argmax(1) == labels).sum())
        return good / len(nodes)

    def _batches(self, nodes: np.ndarray) -> Iterator[np.ndarray]:
        size = self._settings.batch_size
        return (nodes[start : start + size] for start in range(0, len(nodes), size))

    def _logits_and_labels(
        self, sampler: NeighbourSampler, seeds: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor]:
        dataset, subgraph = self._dataset, sampler.sample(seeds)
        features = {
            node_type: dataset.features[node_type].read(torch.from_numpy(ids)).to(self._device)
            for node_type, ids in subgraph.nodes.items()
        }
        labels = torch.from_numpy(dataset.labels_of(seeds)).to(self._device)
        return self.model(subgraph, features, dataset.seed_type), labels
