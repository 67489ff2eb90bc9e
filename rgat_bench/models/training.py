"""Trains a model in mini-batches with Adam, on the sampler that runs use."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from rgat_bench.errors import InputError, RunError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.host.devices import CPU
from rgat_bench.models.base import Model, Recipe, random_model
from rgat_bench.records.progress import log, timed_progress
from rgat_bench.sampling.sampler import NeighbourSampler

_MIN_EVALUATION_BATCH = 256


class Trainer:
    def __init__(
        self,
        kind: type[Model],
        recipe: Recipe,
        dataset: Dataset,
        *,
        sampler: type[NeighbourSampler] = NeighbourSampler,
        eval_fanouts: tuple[int, ...] | None = None,
        device: str = CPU,
        seed: int = 0,
    ) -> None:
        if not (len(dataset.task.train_nodes) and len(dataset.task.validation_nodes)):
            raise InputError("training needs a dataset with both training and validation nodes")
        dataset.task.require_labels(dataset.task.train_nodes, "training")
        dataset.task.require_labels(dataset.task.validation_nodes, "validation")
        self._recipe = recipe
        self._dataset = dataset
        self._device = device
        self._seed = seed
        self._rng = np.random.default_rng(seed)
        shape = recipe.shape(dataset.schema, dataset.task.class_count)
        self.model = random_model(kind, dataset.schema, shape, seed).to(device)
        self._sampler = sampler(dataset.graph, dataset.task.node_type, recipe.fanouts)
        self._eval_sampler = replace(self._sampler, fanouts=eval_fanouts or recipe.fanouts)
        self._optimiser = torch.optim.Adam(
            self.model.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay
        )
        self._report = timed_progress("Training")

    def train(self) -> float:
        """Leaves the model at its best epoch on the validation nodes, and returns that accuracy."""
        best = -1.0
        best_state = {}
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self._seed)
            for epoch in range(self._recipe.epochs):
                loss = self._train_epoch(epoch)
                accuracy = self.evaluate(self._dataset.task.validation_nodes)
                log.info("Epoch %d: loss %.4f, validation %.2f%%", epoch + 1, loss, 100 * accuracy)
                if accuracy > best:
                    best = accuracy
                    best_state = copy.deepcopy(self.model.state_dict())
        self.model.load_state_dict(best_state)
        return best

    def test_nodes(self) -> np.ndarray | None:
        """Returns the dataset's samples, if they have labels and are a test of their own."""
        dataset = self._dataset
        nodes = self._dataset.task.query_nodes
        is_seen = np.array_equal(nodes, dataset.task.validation_nodes) or len(nodes) == len(
            dataset.task.labels
        )
        return nodes if dataset.task.has_labels(nodes) and not is_seen else None

    @torch.no_grad()
    def evaluate(self, nodes: np.ndarray) -> float:
        self.model.eval()
        size = max(self._recipe.batch_size, _MIN_EVALUATION_BATCH)
        batches = self._logits_and_labels(self._eval_sampler, nodes, size)
        good = sum(int((logits.argmax(1) == labels).sum()) for logits, labels in batches)
        return good / len(nodes)

    def _train_epoch(self, epoch: int) -> float:
        """Makes one pass over the training nodes, and returns the mean loss."""
        self.model.train()
        nodes = self._rng.permutation(self._dataset.task.train_nodes)
        seen = 0
        total = 0.0
        sampler = replace(self._sampler, seed=int(self._rng.integers(2**62)))
        for logits, labels in self._logits_and_labels(sampler, nodes, self._recipe.batch_size):
            loss = cross_entropy(logits, labels)
            if not math.isfinite(value := loss.item()):
                raise RunError(
                    "the loss is not finite: lower --learning-rate, or look for a NaN feature"
                )
            self._optimiser.zero_grad()
            loss.backward()
            self._optimiser.step()
            seen = seen + len(labels)
            total = total + value * len(labels)
            self._report((epoch + seen / len(nodes)) / self._recipe.epochs)
        return total / seen

    def _logits_and_labels(
        self, sampler: NeighbourSampler, nodes: np.ndarray, size: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        dataset = self._dataset
        batches = sampler.load(nodes, size, dataset.features, self._device)
        labels = torch.from_numpy(dataset.task.labels_of(nodes)).to(self._device).split(size)
        for (subgraph, tables), batch_labels in zip(batches, labels, strict=True):
            features = {name: table.decoded() for name, table in tables.items()}
            yield self.model(subgraph, features, dataset.task.node_type), batch_labels
