"""Reads what PyG, NumPy and Lightning put in a `torch.save` file, and runs no code from it.

No class that a file names is imported. Unpickling gives tensors, plain values and inert records of
everything else. A second pass then builds the objects that we know, from their data alone.
"""

import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from rgat_bench.errors import InputError


class Record:
    """Stands for an object in a file. A subclass is made for each name that the file uses."""

    name: str
    arguments: tuple
    state: Any

    def __new__(cls, *arguments: object, **named: object) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        record.state = None
        return record

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __call__(self, *arguments: object) -> "Record":
        """What it would make, as PyG does a `Batch`, is refused under this record's name."""
        return self

    def __setitem__(self, key: object, value: object) -> None:
        """Pickle fills a container in this way or by `append`, and no builder reads its items."""

    def append(self, item: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"<{self.name}>"


Build = Callable[..., Any]
"""Builds a value of the file. An optional second argument is its key, for messages."""
Builders = Mapping[str, Callable[[Record, Build], Any]]
"""Gives the function that builds each class, by its full name."""


def load_safely(file: Path, mapped: bool, builders: Builders) -> Any:
    """The file must be in the zip format, in which torch unpickles with nothing but our module."""
    own_pickle = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
    saved = torch.load(str(file), "cpu", own_pickle, weights_only=False, mmap=mapped)
    return _Builder(file, {**_BUILDERS, **builders}).build(saved)


def _rebuild_subclass(rebuild: Callable, kind: object, arguments: tuple, state: Any) -> Any:
    """PyG's `EdgeIndex` and `Index` wrap a plain tensor, which is all that we need of them."""
    if getattr(kind, "name", "").rpartition(".")[2] in ("EdgeIndex", "Index") and "_data" in state:
        return state["_data"]
    return rebuild(*arguments)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        f"torch._utils.{name}": getattr(torch._utils, name)
        for name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_sparse_tensor")
    },
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": _rebuild_subclass,
    "torch.nn.parameter.UninitializedParameter": lambda *_: torch.nn.UninitializedParameter(),
    "torch.nn.parameter.UninitializedBuffer": lambda *_: torch.nn.UninitializedBuffer(),
    "torch.serialization._get_layout": torch.serialization._get_layout,
    "torch.Size": torch.Size,
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "collections.Counter": dict,
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),
    "builtins.bytes": lambda: b"",
    **{f"builtins.{kind.__name__}": kind for kind in (set, frozenset, complex)},
}
_NOTES = re.compile(
    r"argparse\.Namespace|types\.SimpleNamespace|pathlib\.(_local\.)?\w*Path|datetime\.\w+|typing\.\w+"
    r"|decimal\.Decimal|uuid\.UUID|collections\.deque|torch\.(device|torch_version\.TorchVersion)"
    r"|builtins\.(x?range|slice|bytearray|int|long|float|str|unicode|bool|list|dict|tuple)"
    r"|numpy\.(dtype|(u?int|float|bool)\w*)|(omegaconf|lightning|lightning_fabric|pytorch_lightning)\..+"
)
"""Scripts keep these beside their weights and graphs. Nothing reads them, so they stay records."""
_LIBRARIES = "torch.nn.modules.", "torch.optim.", "torch_geometric."
"""A file may name these libraries' classes, as a hyperparameter does an activation."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Returns a new object each time, since a file can set attributes on what it is given."""
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if function := _FUNCTIONS.get(full_name):
            return lambda *arguments: function(*arguments)
        return type("Record", (Record,), {"name": full_name})


class _Builder:
    def __init__(self, file: Path, builders: Builders) -> None:
        self._file = file
        self._builders = builders
        self._built: dict[int, tuple[object, object]] = {}  # holding a value reserves its id
        self._keys: list[object] = []

    def build(self, value: Any, key: object = None) -> Any:
        if not isinstance(value, dict | list | tuple | set | frozenset | Record | type):
            return value
        if id(value) not in self._built:
            self._keys.append(key)
            self._built[id(value)] = value, None  # a reference back to it is dropped
            self._built[id(value)] = value, self._from_parts(value)
            self._keys.pop()
        return self._built[id(value)][1]

    def _from_parts(self, value: Any) -> Any:
        if isinstance(value, dict):
            value.update({key: self.build(item, key) for key, item in dict.items(value)})
            return value
        if isinstance(value, list | tuple | set | frozenset):
            return type(value)(map(self.build, value))
        if isinstance(value, Record) and (builder := self._builders.get(value.name)):
            return builder(value, self.build)
        is_known_class = isinstance(value, type) and value.name.startswith(_LIBRARIES)  # type: ignore[attr-defined]
        if is_known_class or _NOTES.fullmatch(value.name):
            return value
        raise InputError(self._refusal(value.name))

    def _refusal(self, name: str) -> str:
        keys = [str(key) for key in self._keys if key is not None]
        where = f" in {' > '.join(keys)}" if keys else ""
        cure = "save a state_dict(), or a plain Data or HeteroData"
        if keys:
            cure = f"delete {keys[-1]}, or make it a tensor, an array or a list, and save it again"
        return (
            f"{self._file} holds something other than tensors and plain values ({name}{where}), "
            f"so it was not loaded; {cure}"
        )


def _dtype_of(record: Record) -> np.dtype:
    """Goes by the type's code alone, since NumPy would trust the sizes and flags in its state."""
    code = record.arguments[0]
    _, byte_order, *_, last = record.state
    if not re.fullmatch(r"[biufcSUOMm]\d+", code):
        raise ValueError(f"it has a NumPy array of the type {code}, which is not supported")
    if code[0] in "Mm":
        unit, count, *_ = last[1]
        code += "" if unit == b"generic" else f"[{count}{unit.decode()}]"
    return np.dtype("O" if code[0] == "O" else byte_order + code)


def _array(record: Record, build: Build) -> np.ndarray:
    *_, shape, kind, is_fortran, content = record.state
    if (dtype := _dtype_of(kind)).hasobject:
        return np.fromiter(map(build, content), object, len(content)).reshape(shape)
    values = np.frombuffer(content, dtype) if dtype.itemsize else np.zeros(0, dtype)
    return values.reshape(shape, order="F" if is_fortran else "C").copy()


def _array_in_a_buffer(record: Record, build: Build) -> np.ndarray:
    """Pickle's protocol 5 writes a contiguous array in this way."""
    content, kind, shape, order = record.arguments
    return np.frombuffer(content, _dtype_of(kind)).reshape(shape, order=order).copy()


def _scalar(record: Record, build: Build) -> Any:
    kind, content = record.arguments
    return np.frombuffer(content, _dtype_of(kind))[0] if content else ""


_BUILDERS: Builders = {
    f"numpy.{core}.{name}": builder
    for core in ("core", "_core")
    for name, builder in {
        "multiarray._reconstruct": _array,
        "multiarray.scalar": _scalar,
        "numeric._frombuffer": _array_in_a_buffer,
    }.items()
}
