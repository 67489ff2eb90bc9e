"""Turns a backend's output into arrays or classes, and explains one that is not finite."""

from collections.abc import Callable

import numpy as np
import torch

from rgat_bench.backends.base import Output, Workload
from rgat_bench.errors import RunError
from rgat_bench.files.arrays import as_array
from rgat_bench.graph.links import RANKED
from rgat_bench.graph.scoring import Scoring

_PIECE_ROWS = 8192
_FLOAT32 = np.dtype(np.float32)
_INTEGERS = {torch.int8, torch.int16, torch.int32, torch.int64}
_INTEGERS |= {torch.uint8, torch.uint16, torch.uint32, torch.uint64}


FindCause = Callable[[np.ndarray], str | None]
"""Says why a batch's logits are not finite, if it can tell."""


def on_the_host(output: Output) -> np.ndarray:
    if isinstance(output, np.ndarray) and output.dtype is _FLOAT32:
        return output
    rows = as_array(output)
    return rows.astype(np.float32, copy=False) if rows.dtype.kind == "f" else rows


def responses_of(
    output: Output, seeds: np.ndarray, scoring: Scoring, find_cause: FindCause
) -> np.ndarray:
    """Checks an output, and returns the seeds' classes or, if the task takes them, the outputs.

    A recommendation's response is its targets.
    """
    if scoring.kind == "recommendations":
        best = np.asarray(output)
        return (best["target"] if best.dtype == RANKED else best).astype(np.int32)
    name = scoring.dataset.task.sample_name
    classes = classes_of(output, seeds, name, scoring.outputs, find_cause)
    has_only_classes = np.ndim(output) == 1
    if not scoring.takes_outputs or (has_only_classes and scoring.takes_classes):
        return classes
    if has_only_classes:
        raise RunError(f"the backend gives only classes, and {scoring.metric} needs its outputs")
    return on_the_host(output)


def classes_of(
    output: Output, seeds: np.ndarray, node_type: str, class_count: int, find_cause: FindCause
) -> np.ndarray:
    """Checks an output, which holds either logits or classes, and returns the seeds' classes."""
    output = torch.as_tensor(output)
    count = len(seeds)
    if output.shape == (count, class_count) and output.is_floating_point():
        classes = _places_of_largest(output)
        if (is_not_finite := classes < 0).any():
            seed = seeds[is_not_finite][0]
            cause = find_cause(seeds) or "a value may have overflowed; a wider --dtype may help"
            raise RunError(f"{node_type} {seed}'s logits are not finite: {cause}")
        return classes
    if output.shape != (count,) or output.dtype not in _INTEGERS:
        raise RunError(
            f"the backend answered {count} seeds with {output.dtype} {list(output.shape)}, "
            f"not logits [{count}, {class_count}] or integer classes [{count}]"
        )
    answers = output.cpu().numpy()
    if not 0 <= answers.min() <= answers.max() < class_count:
        raise RunError(f"the backend answered with a class outside 0 to {class_count - 1}")
    return answers


def _places_of_largest(logits: torch.Tensor) -> np.ndarray:
    """Gives -1 where the largest is not finite. A NaN counts as largest, and -inf may mask a class.

    NumPy does this on the host, since torch would start a team of threads for each calling thread.
    """
    if logits.device.type != "cpu":
        largest, places = logits.max(dim=1)
        return places.where(largest.isfinite(), -1).cpu().numpy()
    rows = as_array(logits)
    classes = rows.argmax(1)
    return np.where(np.isfinite(rows[np.arange(len(rows)), classes]), classes, -1)


def not_finite_feature(workload: Workload, seeds: np.ndarray) -> str | None:
    """Samples the batch again. A framework's sampler may draw other edges, and miss the node."""
    for node_type, ids in workload.sampler.sample(seeds).nodes.items():
        for piece in torch.from_numpy(np.unique(ids)).split(_PIECE_ROWS):
            is_finite = workload.features[node_type].read(piece).isfinite().all(dim=1)
            if not is_finite.all():
                return f"{node_type} {piece[~is_finite][0]} has a feature that is NaN or infinite"
    return None
