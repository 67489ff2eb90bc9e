"""Takes the output of one of a module's layers, in place of the module's own."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor, jit, nn
from torch.utils._pytree import tree_map_only
from torch_geometric.nn.to_hetero_transformer import key2str

from rgat_bench.errors import InputError
from rgat_bench.options.pickling import copied

_OUTPUTS: ContextVar[list[object]] = ContextVar("outputs")


def tap(module: nn.Module, name: str, node_type: str) -> None:
    """Changes the module, so that `tapped_output` can take what this layer gives for the type."""
    layers = dict(module.named_modules(remove_duplicate=False))
    if name not in layers or not name:
        known = ", ".join(filter(None, layers)) or "none"
        raise InputError(f"the model has no layer {name!r}; it has {known}")
    layer = layers[name]
    if isinstance(layer, nn.ModuleDict):  # `to_hetero` has a copy for each type or relation
        spelt = key2str(node_type)
        copies = [key for key in layer if key in (node_type, spelt) or key.endswith(f"__{spelt}")]
        if len(copies) != 1:
            listed = ", ".join(f"{name}.{key}" for key in copies or layer)
            raise InputError(
                f"the model's {name} has {len(copies)} layers that give rows for {node_type}; "
                f"name one of {listed}, or a layer that follows them"
            )
        layer = layer[copies[0]]
    if isinstance(layer, jit.ScriptModule):
        raise InputError(f"the model's {name} is TorchScript, whose output cannot be taken")
    layer.register_forward_hook(_keep)


def without_taps(module: nn.Module) -> nn.Module:
    """Returns a copy."""
    for layer in (plain := copied(module)).modules():
        for key in [key for key, hook in layer._forward_hooks.items() if hook is _keep]:
            del layer._forward_hooks[key]
    return plain


def tapped_output(name: str, forward: Callable[[], object]) -> Any:
    token = _OUTPUTS.set(outputs := list[object]())
    try:
        forward()
    finally:
        _OUTPUTS.reset(token)
    if len(outputs) != 1:
        raise InputError(
            f"the model calls its {name} {len(outputs)} times, so that has no one output; name a "
            "layer that is called once"
        )
    return outputs[0]


def _keep(layer: nn.Module, arguments: tuple, output: object) -> None:
    # It keeps a copy, since the next layer may work in place.
    _OUTPUTS.get().append(tree_map_only(Tensor, lambda rows: rows.clone(), output))
