"""MLPerf's split of IGBH's papers."""

from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.datasets.igbh.layout import FULL_PAPERS
from rgat_bench.datasets.igbh.sizes import SPLIT_SEED, VALIDATION_FRACTION
from rgat_bench.errors import InputError
from rgat_bench.progress import log

_TRAINING_FRACTION = 0.6
_CALIBRATION_PAPERS = 5_000
_LABELLED_IN_FULL = {2983: 157_675_969, 19: 227_130_858}


class Split(NamedTuple):
    train: torch.Tensor
    validation: torch.Tensor
    calibration: torch.Tensor


def split_papers(
    papers: int,
    classes: int,
    seed: int = SPLIT_SEED,
    validation_fraction: float = VALIDATION_FRACTION,
) -> Split:
    labelled = _LABELLED_IN_FULL[classes] if papers == FULL_PAPERS else papers
    if labelled == _LABELLED_IN_FULL[19]:
        log.warning("This split differs between torch's versions; MLPerf's has 2,983 classes.")
    train, validation = (
        int(labelled * share) for share in (_TRAINING_FRACTION, validation_fraction)
    )
    if not validation:
        raise InputError(f"{validation_fraction} of {labelled:,} papers leaves none to validate")
    order = torch.from_numpy(np.empty(labelled, np.int64))  # NumPy requests huge pages
    torch.randperm(labelled, generator=torch.Generator().manual_seed(seed), out=order)
    return Split(order[:train], order[train : train + validation], order[:_CALIBRATION_PAPERS])
