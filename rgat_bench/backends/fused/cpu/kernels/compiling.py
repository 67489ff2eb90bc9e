"""Compiles kernels through Numba, which keeps them on disk, and calls them by their addresses.

Each kernel is compiled once and by itself, so another number format costs only its own loops.
"""

import ctypes
import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

from llvmlite import ir
from numba import cfunc, types
from numba.core import cgutils
from numba.extending import intrinsic

from rgat_bench.backends.fused.cpu.engines import Engine
from rgat_bench.backends.fused.cpu.kernels.code import I64, Address, Code

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_DIGEST = hashlib.sha256(b"".join(file.read_bytes() for file in _SOURCES)).hexdigest()[:12]


def versioned(function: _Function) -> _Function:
    """Adds a hash of all kernel sources to the name, since Numba's cache watches only one file."""
    function.__qualname__ += f"_{_DIGEST}"
    return function


@cache
def compile_kernel(write: Callable[..., None], engine: Engine, *constants: object) -> Any:
    """Compiles `write(code, engine, *constants, ...)`, whose other parameters are the kernel's.

    Each of those is an `Address` or an integer `Value`. The kernel takes a list of them all.
    """
    parameters = list(inspect.signature(write).parameters.values())[2 + len(constants) :]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        listed = Address(builder, values[0])
        arguments = [
            listed.entry(n) if parameter.annotation is Address else (listed + 8 * n).load(I64)
            for n, parameter in enumerate(parameters)
        ]
        write(Code(builder), engine, *constants, *arguments)

    body = intrinsic(lambda context, arguments: (types.void(arguments), generate))
    # Numba could not cache a closure over `body`, so it gets a function with globals of its own.
    kernel = FunctionType(_template.__code__, {"_body": body, "__name__": __name__})
    variant = repr((engine._replace(needs=frozenset()), constants)).encode()  # sets have no order
    kernel.__qualname__ = f"{write.__name__}_{hashlib.sha256(variant).hexdigest()[:12]}"
    return cfunc(types.void(types.voidptr), cache=True)(versioned(kernel))


_body: Any = None


def _template(arguments: Any) -> None:
    _body(arguments)


@intrinsic
def invoke(typing_context: Any, kernel: Any, arguments: Any) -> Any:
    """Calls the kernel at an address, from Numba's code, with a tuple of 64-bit integers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        listed = cgutils.alloca_once_value(builder, values[1])
        kind = ir.FunctionType(ir.VoidType(), [listed.type])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), [listed])

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), generate


def invoke_from_python(kernel: int, *arguments: int) -> None:
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(kernel)
    function((ctypes.c_int64 * len(arguments))(*arguments))
