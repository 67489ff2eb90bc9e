"""Recognises the checkpoints that do not name their model, by their tensors.

These are the official one (from DGL), MLPerf Training's (from PyG), and our own of format 1.
"""

import re

from torch import Tensor

from rgat_bench.models.base import Shape

_PYG_NAMES = {"lin.weight": "fc.weight", "att_src": "attn_l", "att_dst": "attn_r"}
_PYG_KEY = re.compile(r"convs\.(\d+)\.convs\.<?.+?_{2,3}(?P<name>[^_].*?)_{2,3}[^_].*?>?\.(.+)")
_LAYER_KEY = re.compile(r"layers\.(\d+)\.mods\.([^.]+)\.attn_l")


def own_key(key: str) -> str:
    """Translates the name of one of R-GAT's tensors into ours."""
    if match := _PYG_KEY.fullmatch(key):
        layer, relation, parameter = match.groups()
        parameter = re.sub(r"^lin_(src|dst)", "lin", parameter)  # PyG 2.4 and older
        return f"layers.{layer}.mods.{relation}.{_PYG_NAMES.get(parameter, parameter)}"
    return re.sub(r"^lin\.", "linear.", key.removeprefix("model."))


def recognise(state: dict[str, Tensor]) -> tuple[str, Shape]:
    """Returns the model's name and sizes, or raises ValueError."""
    if "convs.0.lin.weight" in state:
        layers = sum(key.endswith(".lin.weight") for key in state)
        hidden, features = state["convs.0.lin.weight"].shape
        classes = len(state[f"convs.{layers - 1}.lin.weight"])
        return "gcn", Shape(features, classes, hidden, 1, layers)
    found = [match.groups() for key in state if (match := _LAYER_KEY.fullmatch(key))]
    if not found:
        raise ValueError("it has no attention layers")
    first = f"layers.0.mods.{found[0][1]}"
    for key in (f"{first}.fc.weight", f"{first}.attn_l", "linear.weight"):
        if key not in state:
            raise ValueError(f"{key} is missing")
    hidden, features = state[f"{first}.fc.weight"].shape
    heads, layers = state[f"{first}.attn_l"].shape[1], len({layer for layer, _ in found})
    return "rgat", Shape(features, len(state["linear.weight"]), hidden, heads, layers)
