"""Pickles a program's objects by value, including the code that PyG generates for them."""

import io
import pickle
import sys
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle


def pickled(value: object) -> bytes:
    for name, module in list(sys.modules.items()):
        # PyG writes a layer's methods into a temporary module, which no other process can import.
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and Path(file).name.startswith(f"{name}_"):
            cloudpickle.register_pickle_by_value(module)
    _Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def copied(value: object) -> Any:
    """Copies within this process, sharing classes and functions.

    cloudpickle would set the methods of a script's own class anew, with copies of their globals.
    """
    shared: list[object] = []

    class Sharing(_Pickler):
        def persistent_id(self, part: object) -> int | None:
            if not isinstance(part, type | FunctionType):
                return None
            shared.append(part)
            return len(shared) - 1

    class Loading(pickle.Unpickler):
        def persistent_load(self, number: int) -> object:
            return shared[number]

    Sharing(stream := io.BytesIO()).dump(value)
    return Loading(io.BytesIO(stream.getvalue())).load()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if _is_a(value, "torch.fx", "GraphModule"):
            return _as_plain_module(value)
        if _is_a(value, "torch.jit", "ScriptModule"):
            return sys.modules["torch.jit"].load, (io.BytesIO(value.save_to_buffer()),)
        if _is_a(value, "torch_geometric.nn", "Sequential"):
            # On loading, it would import the script that made it, and so run that script again.
            return object.__new__, (type(value),), vars(value) | {"_caller_module": "torch.nn"}
        return super().reducer_override(value)


def _as_plain_module(traced: Any) -> tuple:
    """Keeps `to_hetero`'s code. torch would trace it again, and lose its optional arguments."""
    base = sys.modules["torch"].nn.Module
    plain, own = (
        type(type(traced).__name__, (base,), {"forward": type(traced).forward}),
        vars(base()),
    )
    return plain, (), {name: v for name, v in vars(traced).items() if name in own or name[0] != "_"}


def _is_a(value: object, module: str, name: str) -> bool:
    """Imports nothing, since a value cannot be of a class that has not been loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
