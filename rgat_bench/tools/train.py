"""The `train` job: mini-batches with Adam, on the sampler that runs use."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from rgat_bench.datasets.registry import open_dataset
from rgat_bench.errors import InputError, RunError
from rgat_bench.files.disk import require_space, require_writable, unused_name
from rgat_bench.files.scratch import kept_folder
from rgat_bench.graph.dataset import Dataset
from rgat_bench.models.checkpoint import checkpoint_bytes, save_checkpoint
from rgat_bench.models.defaults import DEFAULTS, Defaults
from rgat_bench.models.registry import Model, random_model
from rgat_bench.models.rgat import Shape
from rgat_bench.progress import log, timed_progress
from rgat_bench.runtime.hardware import choose_device
from rgat_bench.sampling.registry import find_sampler
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.tools.settings import TrainSettings

_LEAST_EVALUATION_BATCH = 256


class Accuracies(NamedTuple):
    validation: float
    test: float | None
    """None for a dataset, like IGBH, whose samples are its validation nodes."""


def train(**options: Any) -> Accuracies:
    """Saves the epoch that is best on the validation nodes."""
    settings = TrainSettings.of(options)
    given = settings.model_dump(include=set(Defaults._fields), exclude_none=True)
    recipe = DEFAULTS[settings.model_name]._replace(**given)
    _check(settings, recipe)
    dataset = open_dataset(settings)
    trainer = _Trainer(settings, recipe, dataset)
    require_space(settings.output.parent, len(checkpoint_bytes(trainer.model)), "the checkpoint")
    best, best_state = -1.0, {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        for epoch in range(recipe.epochs):
            loss, accuracy = trainer.fit(epoch), trainer.evaluate(dataset.validation_nodes)
            log.info("Epoch %d: loss %.4f, validation %.2f%%", epoch + 1, loss, 100 * accuracy)
            if accuracy > best:
                best, best_state = accuracy, copy.deepcopy(trainer.model.state_dict())
    trainer.model.load_state_dict(best_state)
    _save(trainer.model, settings.output)
    has_test = not np.array_equal(dataset.query_nodes, dataset.validation_nodes)
    return Accuracies(best, trainer.evaluate(dataset.query_nodes) if has_test else None)


def _save(model: Model, file: Path) -> None:
    """The name may have been taken meanwhile, or the disk filled."""
    try:
        save_checkpoint(model, file)
    except InputError as error:
        kept = unused_name(file) if file.exists() else kept_folder() / file.name
        save_checkpoint(model, kept)
        raise RunError(f"{error}. The trained model is kept in {kept}") from error


def _check(settings: TrainSettings, recipe: Defaults) -> None:
    find_sampler(settings.sampler)
    if settings.heads and settings.model_name == "gcn":
        raise InputError("--heads does not apply to GCN")
    if recipe.hidden % recipe.heads:
        raise InputError(f"--hidden {recipe.hidden} is not a multiple of --heads {recipe.heads}")
    if len(settings.eval_fanouts or recipe.fanouts) != len(recipe.fanouts):
        raise InputError(f"--eval-fanouts needs {len(recipe.fanouts)} numbers, one for each layer")
    if settings.output.exists():
        raise InputError(f"{settings.output} already exists; choose another --output")
    require_writable(settings.output.parent)


class _Trainer:
    def __init__(self, settings: TrainSettings, recipe: Defaults, dataset: Dataset) -> None:
        self._recipe, self._dataset, self._device = recipe, dataset, choose_device(settings.device)
        self._rng = np.random.default_rng(settings.seed)
        self._sampler = find_sampler(settings.sampler)(
            dataset.graph, dataset.seed_type, recipe.fanouts
        )
        self._eval_sampler = replace(self._sampler, fanouts=settings.eval_fanouts or recipe.fanouts)
        sizes = recipe.hidden, recipe.heads, len(recipe.fanouts)
        shape = Shape(dataset.feature_width, dataset.class_count, *sizes)
        model = random_model(settings.model_name, dataset.graph, shape, settings.seed)
        self.model = model.to(self._device)
        self._optimiser = torch.optim.Adam(
            self.model.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay
        )
        self._report = timed_progress("Training")

    def fit(self, epoch: int) -> float:
        """One pass over the training nodes. Returns the mean loss."""
        self.model.train()
        nodes, seen, total = self._rng.permutation(self._dataset.train_nodes), 0, 0.0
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
            seen, total = seen + len(labels), total + value * len(labels)
            self._report((epoch + seen / len(nodes)) / self._recipe.epochs)
        return total / seen

    @torch.no_grad()
    def evaluate(self, nodes: np.ndarray) -> float:
        self.model.eval()
        size = max(self._recipe.batch_size, _LEAST_EVALUATION_BATCH)
        batches = self._logits_and_labels(self._eval_sampler, nodes, size)
        good = sum(int((logits.argmax(1) == labels).sum()) for logits, labels in batches)
        return good / len(nodes)

    def _logits_and_labels(
        self, sampler: NeighbourSampler, nodes: np.ndarray, size: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        dataset = self._dataset
        batches = sampler.load(nodes, size, dataset.features, self._device)
        labels = torch.from_numpy(dataset.labels_of(nodes)).to(self._device).split(size)
        for (subgraph, tables), batch_labels in zip(batches, labels, strict=True):
            features = {name: table.decoded() for name, table in tables.items()}
            yield self.model(subgraph, features, dataset.seed_type), batch_labels
