"""Writes a split of IGBH's papers in the files that MLCommons' splitter writes."""

from pathlib import Path

import torch

from rgat_bench.datasets.igbh.splits import Split
from rgat_bench.errors import InputError, reading, writing
from rgat_bench.files.arrays import load_tensors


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
