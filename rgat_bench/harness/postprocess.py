"""Turns a backend's output into responses, and responses into a score."""

from pathlib import Path

import numpy as np

from rgat_bench.engine.answers import FindCause, Output, classes_of
from rgat_bench.errors import writing
from rgat_bench.files.arrays import check_range
from rgat_bench.graph.dataset import Dataset
from rgat_bench.harness.accuracy_log import AccuracyLog
from rgat_bench.harness.official import ACCURACY_TARGET, is_official
from rgat_bench.harness.result import Score
from rgat_bench.progress import log

RESPONSE_TYPE = np.dtype("<i8")


class PostProcessIGBH:
    def __init__(self, dataset: Dataset, find_cause: FindCause = lambda seeds: None) -> None:
        self._dataset, self._find_cause = dataset, find_cause

    def __call__(self, output: Output, seeds: np.ndarray) -> np.ndarray:
        """Returns the seeds' classes. `output` holds either logits or classes."""
        return classes_of(output, seeds, self._dataset, self._find_cause)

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
