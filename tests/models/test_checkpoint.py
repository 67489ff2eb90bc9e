import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch_geometric.nn import GATConv, HeteroConv

from rgat_bench import InputError
from rgat_bench.graph.topology import Relation, Schema
from rgat_bench.models.base import Shape
from rgat_bench.models.checkpoint import load_checkpoint, save_checkpoint
from rgat_bench.models.rgat import RGAT

FILE = Path("model.pt")
RELATIONS = [("paper", "written_by", "author"), ("author", "rev_written_by", "paper")]
SHAPE = Shape(6, 5, hidden=8, heads=2, layers=2)
SCHEMA = Schema({"paper": 6, "author": 6}, tuple(Relation(*r) for r in RELATIONS), "paper")


def load_model():
    return load_checkpoint(FILE).model_for(SCHEMA, SHAPE.classes)


def saved_state():
    save_checkpoint(RGAT(SCHEMA, SHAPE), "rgat", FILE)
    return torch.load(FILE, weights_only=True)["model_state_dict"]


def test_writes_what_the_official_file_holds(golden):
    save_checkpoint(golden.model, "rgat", FILE)
    ours, official = (
        torch.load(file, weights_only=True)["model_state_dict"]
        for file in (FILE, golden.options["model_path"])
    )
    assert ours.keys() == official.keys()
    assert all(torch.equal(ours[key], official[key]) for key in official)


def test_takes_every_size_from_the_tensors():
    state = saved_state()
    torch.save({"model_state_dict": state}, FILE)  # as in the official file
    model = load_model()
    assert model.shape == SHAPE
    assert torch.equal(model.linear.weight, state["model.linear.weight"])


@pytest.mark.parametrize("older", [False, True], ids=["current names", "PyG 2.4 names"])
def test_reads_a_pyg_models_state(older):
    trained = nn.Module()
    trained.convs = nn.ModuleList(
        HeteroConv({r: GATConv(width, 4, 2, add_self_loops=False) for r in RELATIONS})
        for width in (6, 8)
    )
    trained.lin = nn.Linear(8, 5)
    state = trained.state_dict()
    for key in [key for key in state if older and key.endswith(".lin.weight")]:
        weight = state.pop(key)
        state |= {key.replace(".lin.", f".lin_{end}."): weight for end in ("src", "dst")}
    torch.save({"model_state_dict": state}, FILE)

    model = load_model()
    assert model.shape == SHAPE
    ours, theirs = model.attention(1, "rev_written_by"), trained.convs[1].convs[RELATIONS[1]]
    assert torch.equal(ours.fc.weight, theirs.lin.weight)
    assert torch.equal(ours.attn_l, theirs.att_src)
    assert torch.equal(ours.attn_r, theirs.att_dst)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_a_pickled_object_is_refused_and_never_run():
    torch.save({"model_state_dict": saved_state(), "extra": MakesAFolder()}, FILE)
    with pytest.raises(InputError, match="other than tensors"):
        load_checkpoint(FILE)
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("model.linear.bias"), "linear.bias is missing"),
        (
            lambda state: state.update({"model.linear.bias": torch.ones(4)}),
            r"shape \[4\], not \[5\]",
        ),
        (lambda state: state["model.linear.bias"].fill_(torch.nan), "not finite"),
        (lambda state: state.update({"model.norm": torch.ones(1)}), "not one of the model's"),
        (dict.clear, "no attention layers"),
    ],
)
def test_a_damaged_checkpoint_is_refused_with_the_cause(damage, message):
    damage(state := saved_state())
    torch.save({"model_state_dict": state}, FILE)
    with pytest.raises(InputError, match=message):
        load_model()


def test_a_cut_off_download_is_refused():
    saved_state()
    FILE.write_bytes(FILE.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"model\.pt"):
        load_checkpoint(FILE)
