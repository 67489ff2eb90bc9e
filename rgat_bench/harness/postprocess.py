"""Turns a backend's output into responses, and responses into a score."""

from pathlib import Path

import numpy as np

from rgat_bench.backends.base import Output
from rgat_bench.engine.answers import FindCause, responses_of
from rgat_bench.errors import InputError, writing
from rgat_bench.files.arrays import check_range
from rgat_bench.graph.scoring import Scoring
from rgat_bench.harness.accuracy_log import AccuracyLog
from rgat_bench.harness.metrics import scores_of
from rgat_bench.harness.official import ACCURACY_TARGET, is_official
from rgat_bench.harness.result import Score
from rgat_bench.records.progress import log

CLASS_TYPE = np.dtype("<i8")


class Unscored:
    """Takes the place of `PostProcessIGBH` where the outputs only stand for the answers."""

    no_responses = np.empty(0, CLASS_TYPE)

    def __call__(self, output: Output, seeds: np.ndarray) -> np.ndarray:
        return np.asarray(output)


class PostProcessIGBH:
    def __init__(self, scoring: Scoring, find_cause: FindCause = lambda seeds: None) -> None:
        self.scoring = scoring
        self._dataset = scoring.dataset
        self._find_cause = find_cause
        self.no_responses = np.empty(0, CLASS_TYPE)
        """Has the type and the width of the latest responses."""

    def __call__(self, output: Output, seeds: np.ndarray) -> np.ndarray:
        """Returns the seeds' classes or, if the scores need them, their outputs or targets."""
        responses = responses_of(output, seeds, self.scoring, self._find_cause)
        kind = self.scoring.row_type if responses.ndim == 2 else CLASS_TYPE
        self.no_responses = np.empty((0, *responses.shape[1:]), kind)
        return responses

    def score(self, indices: np.ndarray, answers: np.ndarray) -> Score:
        """A sample that was answered more than once counts once, by its first answer."""
        dataset = self._dataset
        distinct, first = np.unique(indices, return_index=True)
        return Score(
            **scores_of(self.scoring, dataset.task.query_nodes[distinct], answers[first]),
            total=len(distinct),
            dataset_total=len(dataset.task.query_nodes),
            target=ACCURACY_TARGET if is_official(dataset) else None,
        )

    def score_log(self, logged: AccuracyLog, text_file: Path) -> Score:
        """Writes the score, and the log's hash, to `text_file`."""
        dataset = self._dataset
        file, indices, answers, hash_line = logged
        check_range(indices, len(dataset.task.query_nodes), f"{file}, for this dataset,", "qsl_idx")
        if answers.ndim == 2:
            if np.isnan(answers).any():
                raise InputError(f"{file} has an output that is NaN")
        elif not self.scoring.takes_classes:
            raise InputError(f"{file} has only classes, which do not give {self.scoring.metric}")
        else:
            check_range(answers, self.scoring.outputs, f"{file}, read as {answers.dtype},", "class")
        if answers.dtype == np.uint8 and self.scoring.outputs > 256:
            log.warning("%s has one-byte responses, so any class above 255 has wrapped.", file)
        score = self.score(indices, answers if answers.ndim == 2 else answers.astype(CLASS_TYPE))
        with writing(text_file):
            text_file.write_text(f"{score}\n{hash_line}\n")
        return score


PostProcess = PostProcessIGBH | Unscored
