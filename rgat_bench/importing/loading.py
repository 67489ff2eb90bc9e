"""Makes our own copy of a user's module, from the object or from a factory and a state dict."""

import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch_geometric.nn import HeteroLinear, Linear, MessagePassing, RGATConv
from torch_geometric.nn.models.rev_gnn import InvertibleModule

from rgat_bench.errors import InputError, explained
from rgat_bench.files.arrays import as_array, load_tensors
from rgat_bench.importing.entry_points import set_entry_point
from rgat_bench.importing.eval_mode import set_eval_mode
from rgat_bench.models.state_dicts import state_dict_in, under_one_prefix
from rgat_bench.options.imports import load_callable
from rgat_bench.options.pickling import PickledOption, copied


def may_draw_weights(given: PickledOption | str) -> bool:
    """A factory draws random weights, and so does a lazy layer when it is first called."""
    if isinstance(given, str):
        return True
    return isinstance(given.content, nn.Module) and bool(lazy_parameters(given.content))


def load_module(
    given: PickledOption | str,
    state_file: Path | None,
    method: str | None,
    open_graph: Callable[[], object],
) -> nn.Module:
    """Returns the module on the CPU and in eval mode. The user's object is not touched."""
    module = (
        given.copied_content() if isinstance(given, PickledOption) else _made_by(given, open_graph)
    )
    if not isinstance(module, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not {type(module).__name__}")
    module = _unwrapped(module)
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
    set_eval_mode(nn.Module.cpu(module))
    return module


def is_in_half_precision(module: nn.Module) -> bool:
    return any(map(_is_half, [*module.parameters(), *module.buffers()]))


def widened(module: nn.Module) -> nn.Module:
    """Returns a copy whose half-precision tensors are in fp32."""
    return copied(module)._apply(lambda tensor: tensor.float() if _is_half(tensor) else tensor)


def lazy_parameters(module: nn.Module) -> set[str]:
    return {name for name, tensor in module.named_parameters() if is_lazy(tensor)}


def weights_digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict(keep_vars=True).items()):
        if isinstance(tensor, Tensor) and not is_lazy(tensor):
            digest.update(name.encode() + as_array(tensor.to_dense()).tobytes())
    return digest.hexdigest()


class _OnOneDevice(nn.Module):
    """Takes the place of a layer's `DataParallel`, and keeps the names of its weights."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *arguments: object, **named: object) -> object:
        return self.module(*arguments, **named)


def _unwrapped(module: nn.Module, is_a_layer: bool = False) -> nn.Module:
    """Takes the wrappers of `torch.compile` and `DataParallel` off the module and its layers."""
    module = getattr(module, "_orig_mod", module)
    if isinstance(module, nn.DataParallel):
        inner = _unwrapped(module.module, is_a_layer)
        return _OnOneDevice(inner) if is_a_layer else inner
    if not isinstance(module, torch.jit.ScriptModule):
        layers = module.named_children()
        module._modules.update({name: _unwrapped(each, True) for name, each in layers})
    return module


def _made_by(path: str, open_graph: Callable[[], object]) -> object:
    """A factory that has exactly one required argument gets the graph."""
    factory = load_callable(path, f"model {path!r}")
    parameters = inspect.signature(factory).parameters.values()
    required = [
        p
        for p in parameters
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    graphs = [open_graph()] if len(required) == 1 else []
    try:
        if graphs and required[0].kind == required[0].KEYWORD_ONLY:
            return factory(**{required[0].name: graphs[0]})
        return factory(*graphs)
    except Exception as error:
        call = f"{path}({'graph' * len(graphs)})"
        raise InputError(f"{call} cannot make the model: {explained(error)}") from error


def _load_state(module: nn.Module, file: Path) -> None:
    saved = state_dict_in(load_tensors(file))
    try:
        module.load_state_dict(under_one_prefix(saved, module.state_dict(keep_vars=True), file))
    except (RuntimeError, TypeError, AttributeError) as error:
        causes = [line.strip() for line in str(error).splitlines()]
        raise InputError(
            f"{file} is not a state dict of this model: {' '.join(causes[1:3] or causes)}"
        ) from error


def _is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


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
