"""Carries the objects that a program gives in place of names to other processes, by value."""

import io
import os
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType, MethodType
from typing import Annotated, Any

import cloudpickle
from pydantic import BeforeValidator, PlainSerializer
from pydantic_core import CoreSchema, core_schema

from rgat_bench.errors import InputError


class PickledOption:
    """Travels to a run's process and its workers by value, so a notebook's classes work there too.

    It is unpacked on first use, so that a failure is reported like any other bad input.
    """

    def __init__(self, content: object, name: str, packed: bytes | None = None) -> None:
        self._content = content
        self._name = name
        self._packed = packed

    @classmethod
    def of(cls, value: object) -> object:
        """Wraps an object under its class's name, or its own. Names and paths stay text."""
        if value is None or isinstance(value, str | PickledOption):
            return value
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return cls(value, getattr(value, "__name__", type(value).__name__))

    @property
    def content(self) -> Any:
        if self._packed is not None:
            self._content = self.copied_content()
            self._packed = None
        return self._content

    def copied_content(self) -> Any:
        try:
            return pickle.loads(self._packed) if self._packed else copied(self._content)
        except Exception as error:
            raise InputError(f"cannot copy {self}: {error}") from error

    def __reduce__(self) -> tuple[type, tuple]:
        return PickledOption, (None, self._name, self._pack())

    def __repr__(self) -> str:
        return self._name

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> CoreSchema:
        return core_schema.is_instance_schema(cls)

    def _pack(self) -> bytes:
        try:
            return self._packed or pickled(self._content)
        except Exception as error:
            raise InputError(f"cannot copy {self}, since it cannot be pickled: {error}") from error


def objects_among(options: Mapping[str, object]) -> list[str]:
    return [name for name, value in options.items() if isinstance(value, PickledOption)]


# pydantic 2.5 reads the function's signature, and `str` has none.
NAMED_IN_JSON = PlainSerializer(lambda value: str(value), str, when_used="json-unless-none")
NameOrObject = Annotated[str | PickledOption, BeforeValidator(PickledOption.of), NAMED_IN_JSON]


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
    """Moves a module's or a graph's tensors to the host, since a run may not see their GPU."""

    def dump(self, value: object) -> None:
        self._moves_to_host = _is_a(value, "torch.nn", "Module") or not callable(value)
        super().dump(value)

    def reducer_override(self, value: Any) -> Any:
        if self._moves_to_host and _is_plain_tensor(value) and value.is_cuda:
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if _is_a(value, "torch.fx", "GraphModule"):
            return _as_plain_module(value)
        if _is_a(value, "torch.jit", "ScriptModule"):
            return sys.modules["torch.jit"].load, (io.BytesIO(value.save_to_buffer()), "cpu")
        if _is_a(value, "torch_geometric.nn", "Sequential"):
            # On loading, it would import the script that made it, and so run that script again.
            compiler = MethodType(_compile_for_itself, value)
            changes = {"_caller_module": "torch.nn", "_set_jittable_template": compiler}
            return object.__new__, (type(value),), vars(value) | changes
        if _is_a(value, "torch.nn", "Module") and "parametrizations" in value._modules:
            return object.__new__, (type(value),), vars(value)  # its own `__getstate__` refuses
        return super().reducer_override(value)


def _compile_for_itself(sequential: Any) -> None:
    """PyG would also give the class this copy's `forward`, which the user's other models read."""
    kind = type(sequential)
    shared = vars(kind).get("forward")
    kind._set_jittable_template(sequential)
    if shared:
        kind.forward = shared
    elif "forward" in vars(kind):
        del kind.forward


def _as_plain_module(traced: Any) -> tuple:
    """Keeps `to_hetero`'s code. torch would trace it again, and lose its optional arguments."""
    base = sys.modules["torch"].nn.Module
    plain = type(type(traced).__name__, (base,), {"forward": type(traced).forward})
    own = vars(base())
    return plain, (), {name: v for name, v in vars(traced).items() if name in own or name[0] != "_"}


def _is_plain_tensor(value: object) -> bool:
    """A parameter is pickled as a plain tensor in a wrapper."""
    return type(value) is getattr(sys.modules.get("torch"), "Tensor", None)


def _is_a(value: object, module: str, name: str) -> bool:
    """Imports nothing, since a value cannot be of a class that has not been loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
