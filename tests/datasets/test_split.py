import hashlib
from pathlib import Path

import pytest
import torch

from rgat_bench import IGBH, InputError, split
from tests.support import sparse_file


def labels_only(size, papers):
    sparse_file(Path(f"igbh/{size}/processed/paper/node_label_2K.npy"), 4 * papers)


@pytest.mark.slow
def test_the_full_split_is_mlperfs(shared):
    labels_only("full", 269_346_174)
    folder = split(path="igbh", calibration=True)
    (folder / "train_idx.pt").unlink()  # 757 MB
    digest = hashlib.sha256(torch.load(folder / "val_idx.pt").numpy()).hexdigest()
    assert digest == "b0cc3c87e7652562a24e86731b7f4749e12af0c495efa8c0b537f2d6f98064fa"
    official = shared / "data/igbh-full/calibration.txt"
    assert (folder / "calibration.txt").read_text().split() == official.read_text().split()


def test_a_dataset_with_no_split_gets_the_same_one_and_is_not_written():
    labels_only("tiny", 100_000)
    implied = IGBH("igbh")
    assert (len(implied.query_nodes), *implied.query_nodes[:3]) == (500, 29181, 66932, 84691)
    assert not list(Path("igbh").rglob("*.pt"))
    folder = split(path="igbh", dataset_size="tiny")
    assert torch.load(folder / "val_idx.pt").tolist() == implied.query_nodes.tolist()
    assert len(torch.load(folder / "train_idx.pt")) == 60_000


def test_another_split_is_never_replaced():
    labels_only("tiny", 1000)
    file = split(path="igbh", dataset_size="tiny") / "val_idx.pt"
    before = file.read_bytes()
    split(path="igbh", dataset_size="tiny")
    with pytest.raises(InputError, match="holds another split"):
        split(path="igbh", dataset_size="tiny", random_seed=1)
    assert file.read_bytes() == before
