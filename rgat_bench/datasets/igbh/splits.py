"""MLPerf's split of IGBH's papers."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.datasets.igbh.layout import FULL_PAPERS
from rgat_bench.datasets.igbh.sizes import SPLIT_SEED, VALIDATION_FRACTION
from rgat_bench.errors import InputError, reading, writing
from rgat_bench.files.arrays import load_tensors
from rgat_bench.records.progress import log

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


def write_split(chosen: Split, folder: Path, with_calibration: bool) -> None:
    # Runs take val_idx.pt as the sign that a split is there, so it comes last.
    files = {folder / "calibration.txt": chosen.calibration} if with_calibration else {}
    files |= {folder / "train_idx.pt": chosen.train, folder / "val_idx.pt": chosen.validation}
    for file, ids in files.items():
        if file.exists() and not torch.equal(_read(file), ids):
            raise InputError(f"{file} holds another split: move it away, or choose an --output")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for file, ids in files.items():
            if not file.exists():
                _write(partial := file.with_name(f"partial-{file.name}"), ids)
                partial.rename(file)


def _read(file: Path) -> torch.Tensor:
    with reading(file, "a list of papers"):
        if file.suffix == ".pt":
            return load_tensors(file).long()
        return torch.tensor([int(word) for word in file.read_text(encoding="utf-8-sig").split()])


def _write(file: Path, ids: torch.Tensor) -> None:
    with file.open("wb") as stream:
        if file.suffix == ".pt":
            torch.save(ids.clone(), stream)  # saving a slice would save its whole storage
        else:
            stream.write("".join(f"{paper}\n" for paper in ids.tolist()).encode())
