"""Turns a backend's output into responses, and responses into a score."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from rgat_bench.errors import RunError, writing
from rgat_bench.files.arrays import check_range
from rgat_bench.graph.dataset import Dataset
from rgat_bench.harness.accuracy_log import AccuracyLog
from rgat_bench.harness.official import ACCURACY_TARGET, is_official
from rgat_bench.harness.result import Score
from rgat_bench.progress import log

RESPONSE_TYPE = np.dtype("<i8")
_INTEGERS = {torch.int8, torch.int16, torch.int32, torch.int64}
_INTEGERS |= {torch.uint8, torch.uint16, torch.uint32, torch.uint64}

Output = torch.Tensor | np.ndarray
FindCause = Callable[[np.ndarray], str | None]
"""Says why a batch's logits are not finite, if it can tell."""


class PostProcessIGBH:
    def __init__(self, dataset: Dataset, find_cause: FindCause = lambda seeds: None) -> None:
        self._dataset, self._find_cause = dataset, find_cause

    def __call__(self, output: Output, seeds: np.ndarray) -> np.ndarray:
        """Returns the seeds' classes. `output` holds either logits or classes."""
        output, count, class_count = torch.as_tensor(output), len(seeds), self._dataset.class_count
        if output.shape == (count, class_count) and output.is_floating_point():
            largest, classes = output.max(dim=1)
            is_finite = largest.isfinite()  # a NaN reaches the maximum, and -inf may mask a class
            if not is_finite.all():
                seed = seeds[~is_finite.cpu().numpy()][0]
                cause = (
                    self._find_cause(seeds)
                    or "a value may have overflowed; a wider --dtype may help"
                )
                raise RunError(f"{self._dataset.seed_type} {seed}'s logits are not finite: {cause}")
            return classes.cpu().numpy()
        if output.shape != (count,) or output.dtype not in _INTEGERS:
            raise RunError(
                f"the backend answered {count} seeds with {output.dtype} {list(output.shape)}, "
                f"not logits [{count}, {class_count}] or integer classes [{count}]"
            )
        answers = output.cpu().numpy()
        if not 0 <= answers.min() <= answers.max() < class_count:
            raise RunError(f"the backend answered with a class outside 0 to {class_count - 1}")
        return answers

    def score(self, indices: np.ndarray, classes: np.ndarray) -> Score:
        """A sample that was answered more than once counts once, by its first answer."""
        dataset = self._dataset
        distinct, first = np.unique(indices, return_index=True)
        good = int((dataset.labels_of(dataset.query_nodes[distinct]) == classes[first]).sum())
        return Score(
            accuracy=good / len(distinct),
            good=good,
            total=len(distinct),
            dataset_total=len(dataset.query_nodes),
            target=ACCURACY_TARGET if is_official(dataset) else None,
        )

    def score_log(self, answers: AccuracyLog, text_file: Path) -> Score:
        """Writes the score, and the log's hash, to `text_file`."""
        dataset, (file, indices, classes, hash_line) = self._dataset, answers
        check_range(indices, len(dataset.query_nodes), f"{file}, for this dataset,", "qsl_idx")
        check_range(classes, dataset.class_count, f"{file}, read as {classes.dtype},", "class")
        if classes.dtype == np.uint8 and dataset.class_count > 256:
            log.warning("%s has one-byte responses, so any class above 255 has wrapped.", file)
        score = self.score(indices, classes)
        with writing(text_file):
            text_file.write_text(f"{score}\n{hash_line}\n")
        return score
