"""The `split` job."""

from pathlib import Path
from typing import Any

import torch

from rgat_bench.datasets.igbh.reader import map_labels, processed_folder
from rgat_bench.datasets.igbh.splits import split_papers
from rgat_bench.errors import InputError, reading, writing
from rgat_bench.files.arrays import load_tensors
from rgat_bench.tools.settings import SplitSettings


def split(**options: Any) -> Path:
    """Writes train_idx.pt and val_idx.pt, and returns their folder. Replaces no other split."""
    settings = SplitSettings.of(options)
    source = processed_folder(settings.path, settings.dataset_size)
    papers, folder = len(map_labels(source, settings.num_classes)), settings.output or source
    chosen = split_papers(
        papers, settings.num_classes, settings.random_seed, settings.validation_frac
    )
    # Runs take val_idx.pt as the sign that a split is there, so it comes last.
    files = {folder / "calibration.txt": chosen.calibration} if settings.calibration else {}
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
    return folder


def _read(file: Path) -> torch.Tensor:
    with reading(file, "a list of papers"):
        if file.suffix == ".pt":
            return load_tensors(file).long()
        return torch.tensor([int(word) for word in file.read_text(encoding="utf-8-sig").split()])


def _write(file: Path, ids: torch.Tensor) -> None:
    with file.open("wb") as stream:
        if file.suffix == ".pt":
            torch.save(ids.clone(), stream)  # a slice would take the whole order along
        else:
            stream.write("".join(f"{paper}\n" for paper in ids.tolist()).encode())
