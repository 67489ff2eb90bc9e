"""Makes our own copy of a user's module, from the object or from a factory and a state dict."""

import hashlib
from collections import OrderedDict
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch_geometric.nn import HeteroLinear, Linear, MessagePassing, RGATConv
from torch_geometric.nn.models.rev_gnn import InvertibleModule

from rgat_bench.errors import InputError, explained
from rgat_bench.files.arrays import load_tensors
from rgat_bench.imports import load_callable
from rgat_bench.models.checkpoint import without_wrappers
from rgat_bench.models.importing.entry_points import set_entry_point
from rgat_bench.pickling import PickledOption

_STATE_KEYS = ("model_state_dict", "state_dict")


def load_module(
    given: PickledOption | str, state_file: Path | None, method: str | None = None
) -> nn.Module:
    """Returns the module on the CPU and in eval mode. The user's object is not touched."""
    module = given.copied_content() if isinstance(given, PickledOption) else _made_by(given)
    if not isinstance(module, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not {type(module).__name__}")
    module = _uncompiled(module)
    if state_file:
        _load_state(module, state_file)
    _zero_unset_memory(module)
    for name, tensor in module.named_parameters():
        if not (is_lazy(tensor) or tensor.isfinite().all()):
            raise InputError(f"the model's {name} is not finite")
    for layer in module.modules():
        if isinstance(layer, MessagePassing) and getattr(layer, "cached", False):
            _forget_graph(layer)
        if isinstance(layer, InvertibleModule):
            layer.disable = True  # it would free its input's memory, which only training needs
    set_entry_point(module, method)
    return module.cpu()._apply(_at_least_fp32).eval()


def lazy_parameters(module: nn.Module) -> set[str]:
    return {name for name, tensor in module.named_parameters() if is_lazy(tensor)}


def weights_digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict(keep_vars=True).items()):
        if isinstance(tensor, Tensor) and not is_lazy(tensor):
            digest.update(name.encode() + tensor.detach().to_dense().numpy().tobytes())
    return digest.hexdigest()


def _uncompiled(module: nn.Module) -> nn.Module:
    """Takes `torch.compile`'s wrappers off the module and its layers, so they can be watched."""
    module = getattr(module, "_orig_mod", module)
    if not isinstance(module, torch.jit.ScriptModule):
        module._modules.update({name: _uncompiled(each) for name, each in module.named_children()})
    return module


def _made_by(path: str) -> object:
    factory = load_callable(path, f"model {path!r}")
    try:
        return factory()
    except Exception as error:
        raise InputError(f"{path}() cannot make the model: {explained(error)}") from error


def _load_state(module: nn.Module, file: Path) -> None:
    state = load_tensors(file)
    if isinstance(state, dict):
        state = next((state[key] for key in _STATE_KEYS if key in state), state)
    try:
        module.load_state_dict(_with_plain_keys(state))
    except (RuntimeError, TypeError, AttributeError) as error:
        causes = [line.strip() for line in str(error).splitlines()]
        raise InputError(
            f"{file} is not a state dict of this model: {' '.join(causes[1:3] or causes)}"
        ) from error


def _with_plain_keys(state: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = OrderedDict((without_wrappers(key), value) for key, value in state.items())
    vars(renamed).update(getattr(state, "__dict__", {}))  # the layers' versions
    return renamed


def _at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _zero_unset_memory(module: nn.Module) -> None:
    """A lazy layer's bias holds whatever was in memory, and so does an unused part of RGATConv."""
    for layer in module.modules():
        if isinstance(layer, RGATConv) and layer.mod != "scaled":
            nn.init.zeros_(layer.l2)
        if (
            isinstance(layer, Linear | HeteroLinear)
            and is_lazy(layer.weight)
            and layer.bias is not None
        ):
            nn.init.zeros_(layer.bias)


def _forget_graph(layer: nn.Module) -> None:
    """A layer with `cached=True` would go on using the edges that it saw first."""
    vars(layer).update({name: None for name in vars(layer) if name.startswith("_cached_")})
    vars(layer)["cached"] = False
