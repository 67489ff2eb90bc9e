"""Takes the output of one of a module's layers, in place of the module's own."""

from collections import defaultdict
from collections.abc import Callable, Collection
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor, jit, nn
from torch.utils._pytree import tree_map_only
from torch_geometric.nn.to_hetero_transformer import key2str

from rgat_bench.errors import InputError

_OUTPUTS: ContextVar[dict[str | None, list[object]]] = ContextVar("outputs")
"""Lists what the layer has given, by node type if `to_hetero` has copied it for each."""


def tap(module: nn.Module, name: str, node_type: str, every_type: Collection[str]) -> None:
    """Changes the module, so that `tapped_output` can take what this layer gives."""
    layers = dict(module.named_modules(remove_duplicate=False))
    if name not in layers or not name:
        known = ", ".join(filter(None, layers)) or "none"
        raise InputError(f"the model has no layer {name!r}; it has {known}")
    layer = layers[name]
    tapped: dict[str | None, nn.Module] = {None: layer}
    if isinstance(layer, nn.ModuleDict):  # `to_hetero` has a copy for each type or relation
        by_type = {each: _copies_for(layer, each) for each in every_type}
        if len(copies := by_type[node_type]) != 1:
            listed = ", ".join(f"{name}.{key}" for key in copies or layer)
            raise InputError(
                f"the model's {name} has {len(copies)} layers that give rows for {node_type}; "
                f"name one of {listed}, or a layer that follows them"
            )
        tapped = {each: layer[keys[0]] for each, keys in by_type.items() if len(keys) == 1}
    for owner, own in tapped.items():
        if not isinstance(own, jit.ScriptModule):
            own.register_forward_hook(partial(_keep, owner))
        elif owner in (None, node_type):
            raise InputError(f"the model's {name} is TorchScript, whose output cannot be taken")


def tapped_output(name: str, node_type: str, forward: Callable[[], object]) -> Any:
    outputs: dict[str | None, list[object]] = defaultdict(list)
    token = _OUTPUTS.set(outputs)
    try:
        forward()
    finally:
        _OUTPUTS.reset(token)
    is_by_type = bool(outputs) and None not in outputs
    if (calls := len(outputs[node_type if is_by_type else None])) != 1:
        raise InputError(
            f"the model calls its {name} {calls} times, so that has no one output; name a layer "
            "that is called once"
        )
    once = {owner: given[0] for owner, given in outputs.items() if len(given) == 1}
    return once if is_by_type else once[None]


def _copies_for(layers: nn.ModuleDict, node_type: str) -> list[str]:
    spelt = key2str(node_type)
    return [key for key in layers if key in (node_type, spelt) or key.endswith(f"__{spelt}")]


def _keep(owner: str | None, layer: nn.Module, arguments: tuple, output: object) -> None:
    # It keeps a copy, since the next layer may work in place.
    _OUTPUTS.get()[owner].append(tree_map_only(Tensor, lambda rows: rows.clone(), output))
