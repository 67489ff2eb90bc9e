"""Finds a model's weights in what a training script saved, beneath its wrappers' names."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rgat_bench.errors import InputError

_USUAL_KEYS = ("model_state_dict", "state_dict", "model")


def state_dict_in(saved: Any) -> Any:
    """Takes a state dict itself, or a checkpoint that has one beside its other entries."""
    entries = (saved.get(key) for key in _USUAL_KEYS) if isinstance(saved, dict) else ()
    return next((entry for entry in entries if isinstance(entry, dict)), saved)


def without_wrappers(key: str) -> str:
    """`torch.compile` puts its wrapper's name into the keys of what it compiled."""
    return key.replace("_orig_mod.", "")


def under_one_prefix(state: Mapping[str, Any], wanted: Collection[str], file: Path) -> dict:
    """Removes the prefix that `DataParallel` or Lightning put before each of the wanted keys."""
    plain = {without_wrappers(key): value for key, value in state.items()}
    prefix = "" if all(key in plain for key in wanted) else _prefix_of(wanted, plain, file)
    found = OrderedDict(_beneath(prefix, plain))
    versions = getattr(state, "_metadata", {}).items()  # of each layer, by its name
    layers = _beneath(prefix, {without_wrappers(f"{name}."): each for name, each in versions})
    vars(found)["_metadata"] = {name.removesuffix("."): each for name, each in layers.items()}
    return found


def _prefix_of(wanted: Collection[str], keys: Collection[str], file: Path) -> str:
    """Returns the prefix that has the most of the wanted keys, so that an error names the rest."""
    first, *_ = wanted
    prefixes = [key.removesuffix(first) for key in keys if f".{key}".endswith(f".{first}")]
    counts = {prefix: sum(prefix + key in keys for key in wanted) for prefix in prefixes}
    if len(whole := [prefix for prefix, count in counts.items() if count == len(wanted)]) > 1:
        raise InputError(
            f"{file} has weights for this model under each of {', '.join(whole)}; save the state "
            "dict of the one that you want"
        )
    return max(counts, key=counts.__getitem__, default="")


def _beneath(prefix: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in entries.items() if key.startswith(prefix)}
