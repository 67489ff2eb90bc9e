"""Reads and writes checkpoints. The ones that we write also load in MLCommons' reference."""

import io
import re
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import TypeAdapter
from torch import Tensor

from rgat_bench.errors import InputError, reading, writing
from rgat_bench.files.arrays import load_tensors
from rgat_bench.files.folders import scratch_folder
from rgat_bench.graph.topology import Schema
from rgat_bench.models.base import Model, Shape, random_model
from rgat_bench.models.registry import MODELS, OFFICIAL_MODEL, find_model
from rgat_bench.models.state_dicts import state_dict_in, without_wrappers
from rgat_bench.options.settings import Fanouts

_PYG_NAMES = {"lin.weight": "fc.weight", "att_src": "attn_l", "att_dst": "attn_r"}
_PYG_KEY = re.compile(r"convs\.(\d+)\.convs\.<?.+?_{2,3}(?P<name>[^_].*?)_{2,3}[^_].*?>?\.(.+)")
_WRAPPERS = re.compile(r"^(module\.|model\.)+")  # of DataParallel, Lightning and the reference
_LAYER_KEY = re.compile(r"layers\.(\d+)\.mods\.([^.]+)\.attn_l")


class Checkpoint(NamedTuple):
    file: Path
    model_name: str
    shape: Shape
    state: dict[str, Tensor]
    fanouts: tuple[int, ...] | None = None
    """`train` records the fan-outs with which it measured the model's accuracy."""

    def model_for(self, schema: Schema, classes: int, dataset: str = "the dataset") -> Model:
        """Builds the model for a graph. `dataset` names that graph if the two do not fit."""
        features = schema.widths[schema.seed_type]
        shape = self.shape
        if (shape.features, shape.classes) != (features, classes):
            raise InputError(
                f"{self.file} is for {shape.features:,} features and {shape.classes:,} classes; "
                f"{dataset} has {features:,} and {classes:,}"
            )
        model = random_model(find_model(self.model_name), schema, shape, seed=0)
        with reading(self.file, f"a {MODELS[self.model_name].title} checkpoint for {dataset}"):
            _check_tensors(self.state, model.state_dict())
        model.load_state_dict(self.state)
        return model


def checkpoint_file(path: Path) -> Path:
    """MLCommons' instructions name the folder that holds the checkpoint."""
    return path / "RGAT.pt" if path.is_dir() else path


def load_checkpoint(file: Path) -> Checkpoint:
    saved = load_tensors(file)
    weights = state_dict_in(saved)
    if not (isinstance(weights, dict) and all(isinstance(v, Tensor) for v in weights.values())):
        raise InputError(f"{file} is not a checkpoint: it has no model_state_dict")
    header = saved.get("rgat_bench")
    with reading(file, "a checkpoint that rgat-bench can run"):
        if header and header["model_name"] not in MODELS:
            raise ValueError(f"it is of the unknown model {header['model_name']!r}")
        is_renamed = not header or header["model_name"] == OFFICIAL_MODEL
        state: dict[str, Tensor] = {}
        for saved_key, tensor in weights.items():
            key = _WRAPPERS.sub("", without_wrappers(saved_key))
            if not tensor.isfinite().all():
                raise ValueError(f"{key} is not finite")
            if not torch.equal(
                state.setdefault(own_key(key) if is_renamed else key, tensor), tensor
            ):
                raise ValueError(f"{key} differs from the tensor that it should repeat")
        name, shape = (
            (header["model_name"], Shape(**header["shape"])) if header else recognise(state)
        )
        recorded = header.get("fanouts") if header else None
        fanouts = TypeAdapter(Fanouts).validate_python(recorded) if recorded else None
    return Checkpoint(file, name, shape, state, fanouts)


def checkpoint_bytes(model: Model, model_name: str, fanouts: tuple[int, ...] | None) -> bytes:
    on_host = {key: tensor.cpu() for key, tensor in model.saved_state().items()}
    header = {"model_name": model_name, "shape": model.shape._asdict(), "fanouts": fanouts}
    torch.save({"model_state_dict": on_host, "rgat_bench": header}, stream := io.BytesIO())
    return stream.getvalue()


def save_checkpoint(
    model: Model, model_name: str, file: Path, fanouts: tuple[int, ...] | None = None
) -> None:
    """Writes the whole file or nothing, and refuses to replace one."""
    with writing(file), scratch_folder(file.parent) as scratch:
        (scratch / file.name).write_bytes(checkpoint_bytes(model, model_name, fanouts))
        file.touch(exist_ok=False)  # claims the name
        (scratch / file.name).replace(file)


def _check_tensors(state: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    for key in sorted(state.keys() | expected.keys()):
        if key not in expected:
            raise ValueError(f"{key} is not one of the model's tensors")
        if key not in state:
            raise ValueError(f"{key} is missing")
        if state[key].shape != expected[key].shape:
            shapes = list(state[key].shape), list(expected[key].shape)
            raise ValueError(f"{key} has shape {shapes[0]}, not {shapes[1]}")


def own_key(key: str) -> str:
    """Translates the name of one of R-GAT's tensors into ours."""
    if match := _PYG_KEY.fullmatch(key):
        layer, relation, parameter = match.groups()
        parameter = re.sub(r"^lin_(src|dst)", "lin", parameter)  # PyG 2.4 and older
        return f"layers.{layer}.mods.{relation}.{_PYG_NAMES.get(parameter, parameter)}"
    return re.sub(r"^lin\.", "linear.", key)


def recognise(state: dict[str, Tensor]) -> tuple[str, Shape]:
    """Finds the model's name and sizes from the tensors alone, or raises ValueError.

    The official checkpoint (from DGL), MLPerf Training's (from PyG) and our first do not name it.
    """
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
    heads = state[f"{first}.attn_l"].shape[1]
    layers = len({layer for layer, _ in found})
    return "rgat", Shape(features, len(state["linear.weight"]), hidden, heads, layers)
