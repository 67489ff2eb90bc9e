"""Computes a task's scores from the answers, as scikit-learn and PyG define them."""

from collections.abc import Callable

import numpy as np

from rgat_bench.datasets.link_tasks import RecommendingTask
from rgat_bench.graph.scoring import Scoring
from rgat_bench.graph.tasks import are_one_hot
from rgat_bench.graph.topology import Adjacency, edge_keys


def scores_of(scoring: Scoring, nodes: np.ndarray, answers: np.ndarray) -> dict[str, float | None]:
    """The answers are classes, or rows of outputs. The keys are fields of `Score`."""
    if isinstance(task := scoring.dataset.task, RecommendingTask):
        return _of_recommendations(task.held_out, nodes, answers)
    if scoring.values is None:
        return _of_classes(scoring, scoring.dataset.task.labels_of(nodes), answers)
    truth = scoring.values[nodes]
    outputs = answers.astype(np.float64)
    is_known = ~np.isnan(truth)
    if scoring.kind == "regression":
        errors = (outputs - truth)[is_known]
        of_ratings = {"rmse": float(np.sqrt(np.mean(errors**2)))} if task.wanted else {}
        return {"mae": float(np.abs(errors).mean()), **of_ratings}
    is_yes = truth == 1
    if truth.shape[1] > 1 and are_one_hot(truth):
        said_yes = outputs.argmax(1)[:, None] == np.arange(truth.shape[1])
    else:
        said_yes = (outputs > (0.5 if are_probabilities(outputs) else 0)) & is_known
    f1 = 2 * (said_yes & is_yes).sum() / max(1, said_yes.sum() + is_yes.sum())
    return _accuracy((said_yes == is_yes).all(1)) | _rankings(truth, outputs) | {"f1": float(f1)}


def are_probabilities(outputs: np.ndarray) -> bool:
    """Logits that all lay between 0 and 1 would say yes to everything, and barely."""
    return bool(outputs.min(initial=0) >= 0 and outputs.max(initial=0) <= 1)


def _of_classes(
    scoring: Scoring, labels: np.ndarray, answers: np.ndarray
) -> dict[str, float | None]:
    classes = answers if answers.ndim == 1 else answers.argmax(1)
    found = _accuracy(classes == labels)
    if scoring.metric == "f1":  # over more than two classes, micro-averaging gives the accuracy
        hits = (classes & labels).sum()
        said = classes.sum() + labels.sum()
        found["f1"] = float(2 * hits / max(1, said)) if scoring.outputs == 2 else found["accuracy"]
    if answers.ndim == 1:
        return found
    scores = answers.astype(np.float64)
    if scores.shape[1] == 2:
        of_first = 0 if are_probabilities(scores) else scores[:, :1]
        return found | _rankings(labels[:, None], scores[:, 1:] - of_first)
    if not are_probabilities(scores):
        scores -= np.logaddexp.reduce(scores, axis=1, keepdims=True)
    return found | _rankings(labels[:, None] == np.arange(scores.shape[1]), scores)


def _of_recommendations(
    held_out: Adjacency, sources: np.ndarray, targets: np.ndarray
) -> dict[str, float | None]:
    """Follows `torch_geometric.metrics`, for which a link that is held out twice counts twice."""
    is_hit = np.isin(edge_keys(targets, sources[:, None]), edge_keys(*held_out.edge_index()))
    counts = np.diff(held_out.offsets)[sources]
    ranks = np.arange(1, targets.shape[1] + 1)
    gains = 1 / np.log2(ranks + 1)
    best_gains = gains.cumsum()[np.minimum(counts, len(ranks)) - 1]
    return {
        "recall": float(np.mean(is_hit.sum(1) / counts)),
        "ndcg": float(np.mean(is_hit @ gains / best_gains)),
        "mrr": float(np.mean((is_hit / ranks).max(1))),
    }


def _accuracy(is_right: np.ndarray) -> dict[str, float | None]:
    return {"accuracy": float(is_right.mean()), "good": int(is_right.sum())}


def _rankings(truth: np.ndarray, scores: np.ndarray) -> dict[str, float | None]:
    """Averages over the labels that have both values among the samples, as OGB does."""
    curves = []
    for column, own in zip(truth.T.astype(np.float64), scores.T, strict=True):
        is_known = ~np.isnan(column)
        if 0 < column[is_known].sum() < is_known.sum():
            curves.append(_counts_above(column[is_known], own[is_known]))

    def mean(measure: Callable[[np.ndarray, np.ndarray], float]) -> float | None:
        return float(np.mean([measure(*curve) for curve in curves])) if curves else None

    return {"roc_auc": mean(_roc_auc), "average_precision": mean(_average_precision)}


def _counts_above(truth: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Counts the positives and the negatives that reach each distinct score, from the highest."""
    _, ranks = np.unique(-scores, return_inverse=True)
    return np.bincount(ranks, truth).cumsum(), np.bincount(ranks, 1 - truth).cumsum()


def _roc_auc(positives: np.ndarray, negatives: np.ndarray) -> float:
    heights = positives - np.diff(positives, prepend=0) / 2
    return heights @ np.diff(negatives, prepend=0) / (positives[-1] * negatives[-1])


def _average_precision(positives: np.ndarray, negatives: np.ndarray) -> float:
    return np.diff(positives, prepend=0) @ (positives / (positives + negatives)) / positives[-1]
