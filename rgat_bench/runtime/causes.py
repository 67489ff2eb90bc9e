"""Finds the feature that made a batch's logits infinite or NaN."""

import numpy as np
import torch

from rgat_bench.backends.base import Workload

_PIECE_ROWS = 8192


def not_finite_feature(workload: Workload, seeds: np.ndarray) -> str | None:
    """Samples the batch again. A framework's sampler may draw other edges, and miss the node."""
    for node_type, ids in workload.sampler.sample(seeds).nodes.items():
        for piece in torch.from_numpy(np.unique(ids)).split(_PIECE_ROWS):
            is_finite = workload.features[node_type].read(piece).isfinite().all(dim=1)
            if not is_finite.all():
                return f"{node_type} {piece[~is_finite][0]} has a feature that is NaN or infinite"
    return None
