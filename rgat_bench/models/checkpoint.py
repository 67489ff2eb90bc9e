"""Reads the official (DGL) and MLPerf Training (PyG) checkpoints, and writes the official one."""

import io
import re
from pathlib import Path

import torch

from rgat_bench.errors import InputError, reading, writing
from rgat_bench.files.arrays import load_tensors
from rgat_bench.files.scratch import scratch_folder
from rgat_bench.models.gcn import GCN
from rgat_bench.models.registry import Model
from rgat_bench.models.rgat import RGAT, Shape

PYG_NAMES = {"lin.weight": "fc.weight", "att_src": "attn_l", "att_dst": "attn_r", "bias": "bias"}
"""The parameters of PyG's `GATConv`, and ours for each."""

_PYG_KEY = re.compile(r"convs\.(\d+)\.convs\.<?.+?_{2,3}(?P<name>[^_].*?)_{2,3}[^_].*?>?\.(.+)")
_LAYER_KEY = re.compile(r"layers\.(\d+)\.mods\.([^.]+)\.attn_l")


def checkpoint_file(path: Path) -> Path:
    """MLCommons' instructions name the folder that holds it."""
    return path / "RGAT.pt" if path.is_dir() else path


def load_checkpoint(file: Path) -> Model:
    """The model in `file`, with every size taken from its tensors."""
    saved = load_tensors(file)
    if not isinstance(saved, dict) or not isinstance(saved.get("model_state_dict"), dict):
        raise InputError(f"{file} is not a checkpoint: it has no model_state_dict")
    with reading(file, "an R-GAT or GCN checkpoint"):
        state: dict[str, torch.Tensor] = {}
        for key, tensor in saved["model_state_dict"].items():
            if not tensor.isfinite().all():
                raise ValueError(f"{key} is not finite")
            if not torch.equal(state.setdefault(_own_name(key), tensor), tensor):
                raise ValueError(f"{key} differs from the tensor that it should repeat")
        model = _gcn_for(state) if "convs.0.lin.weight" in state else _rgat_for(state)
        _check_tensors(state, model.state_dict())
        model.load_state_dict(state)
    return model.eval()


def checkpoint_bytes(model: Model) -> bytes:
    state = own = {key: tensor.cpu() for key, tensor in model.state_dict().items()}
    if isinstance(model, RGAT):  # the official one holds its layers under two names
        state = {f"model.{key}": tensor for key, tensor in own.items()}
        state |= {key: tensor for key, tensor in own.items() if key.startswith("layers.")}
    torch.save({"model_state_dict": state}, stream := io.BytesIO())
    return stream.getvalue()


def save_checkpoint(model: Model, file: Path) -> None:
    """Refuses to replace a file."""
    with writing(file), scratch_folder(file.parent) as scratch:
        (scratch / file.name).write_bytes(checkpoint_bytes(model))
        file.touch(exist_ok=False)  # claims the name
        (scratch / file.name).replace(file)


def _own_name(key: str) -> str:
    if match := _PYG_KEY.fullmatch(key):
        layer, relation, parameter = match.groups()
        parameter = re.sub(r"^lin_(src|dst)", "lin", parameter)  # PyG 2.4 and older
        return f"layers.{layer}.mods.{relation}.{PYG_NAMES.get(parameter, parameter)}"
    return re.sub(r"^lin\.", "linear.", key.removeprefix("model."))


def _gcn_for(state: dict[str, torch.Tensor]) -> GCN:
    layers = sum(key.endswith(".lin.weight") for key in state)
    hidden, features = state["convs.0.lin.weight"].shape
    return GCN(Shape(features, len(state[f"convs.{layers - 1}.lin.weight"]), hidden, 1, layers))


def _rgat_for(state: dict[str, torch.Tensor]) -> RGAT:
    found = [match.groups() for key in state if (match := _LAYER_KEY.fullmatch(key))]
    names = list(dict.fromkeys(name for _, name in found))
    if not names:
        raise ValueError("it has no attention layers")
    first = f"layers.0.mods.{names[0]}"
    for key in (f"{first}.fc.weight", f"{first}.attn_l", "linear.weight"):
        if key not in state:
            raise ValueError(f"{key} is missing")
    hidden, features = state[f"{first}.fc.weight"].shape
    heads = state[f"{first}.attn_l"].shape[1]
    layers = len({layer for layer, _ in found})
    return RGAT(names, Shape(features, len(state["linear.weight"]), hidden, heads, layers))


def _check_tensors(state: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> None:
    for key in sorted(state.keys() | expected.keys()):
        if key not in expected:
            raise ValueError(f"{key} is not one of the model's tensors")
        if key not in state:
            raise ValueError(f"{key} is missing")
        if state[key].shape != expected[key].shape:
            shapes = list(state[key].shape), list(expected[key].shape)
            raise ValueError(f"{key} has shape {shapes[0]}, not {shapes[1]}")
