"""Compiles kernels through Numba, which keeps them on disk, and calls them by their addresses.

Each kernel is compiled once and by itself, so another number format costs only its own loops.
"""

import ctypes
import inspect
from collections import namedtuple
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from rgat_bench.backends.fused.cpu.instruction_sets import InstructionSet
from rgat_bench.backends.fused.cpu.kernels.code import I64, Address, Code, Value
from rgat_bench.graph.formats import FORMATS
from rgat_bench.host.compiled import code_in, with_cache

_HERE = Path(__file__).parent
_KERNEL_FILES = *sorted(_HERE.glob("*.py")), _HERE.parent / "instruction_sets.py"
_SHARED_FILES = (_HERE.parents[3] / name for name in ("sampling/kernels.py", "graph/patches.py"))
_PYTHON_ONLY = {
    *("backend", "batches", "binding", "chains", "edge_packing", "growth", "layerwise", "lending"),
    *("packing", "program", "selection", "terms", "thread_pool"),
}
"""No compiled code comes from these modules, or reads their constants."""
_DRIVER_FILES = (
    file for file in sorted(_HERE.parent.glob("*.py")) if file.stem not in _PYTHON_ONLY
)
_KERNEL_SOURCES = code_in(*_KERNEL_FILES) + repr(FORMATS).encode()
DRIVER_SOURCES = _KERNEL_SOURCES + code_in(*_DRIVER_FILES, *_SHARED_FILES)
"""Covers all that is compiled into the code that calls kernels."""


@cache
def compile_kernel(write: Callable[..., None], isa: InstructionSet, *constants: object) -> Any:
    """Compiles `write(code, isa, *constants, ...)`, whose other parameters are the kernel's.

    Each of those is an `Address` or an integer `Value`. The kernel takes a list of them all.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.call(write_function(builder.module, write, isa, *constants), values)

    body = intrinsic(lambda context, arguments: (types.void(arguments), generate))
    # Numba could not cache a closure over `body`, so it gets a function with globals of its own.
    kernel = FunctionType(_template.__code__, {"_body": body, "__name__": __name__})
    variant = repr((isa, constants)).encode()
    kernel.__qualname__ = write.__name__
    callback = CFunc(kernel, ((types.voidptr,), types.void), locals={}, options={})
    with_cache(callback, kernel, variant, _KERNEL_SOURCES).compile()
    return callback


def write_function(
    module: Any, write: Callable[..., None], isa: InstructionSet, *constants: object
) -> Any:
    """Adds a kernel to one of LLVM's modules, as a function of the list of its arguments."""
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
    function = ir.Function(module, kind, module.get_unique_name(write.__name__))
    function.linkage = "internal"
    if isa.is_arm and not isa.lowered:  # LLVM may not know this CPU, or that it has these
        features = ",".join(f"+{name}" for name in sorted(isa.needs))
        set.add(function.attributes, f'"target-features"="{features}"')  # llvmlite's `add` refuses
    builder = ir.IRBuilder(function.append_basic_block())
    listed = Address(builder, function.args[0])
    parameters = list(inspect.signature(write).parameters.values())[2 + len(constants) :]
    arguments = [
        listed.entry(n) if parameter.annotation is Address else (listed + 8 * n).load(I64)
        for n, parameter in enumerate(parameters)
    ]
    write(Code(builder), isa, *constants, *arguments)
    builder.ret_void()
    return function


@cache
def compile_callback(function: Callable[[Any], None]) -> Any:
    """Compiles a function of the driver by itself, for `invoke` to call as it does a kernel."""
    callback = CFunc(function, ((types.voidptr,), types.void), locals={}, options={})
    with_cache(callback, function, DRIVER_SOURCES).compile()
    return callback


def arguments_of(write: Any) -> Any:
    """Returns the named tuple that `invoke` takes for this kernel, with a field for each argument.

    So a call with a missing or misspelt argument does not compile.
    """
    parameters = inspect.signature(write).parameters.values()
    names = [each.name for each in parameters if each.annotation in (Address, Value)]
    return namedtuple(write.__name__, names)


_body: Any = None


def _template(arguments: Any) -> None:
    _body(arguments)


@intrinsic
def invoke(typing_context: Any, kernel: Any, arguments: Any) -> Any:
    """Calls the kernel at an address, from Numba's code, with its `arguments_of`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        fields = zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)
        words = [context.cast(builder, value, kind, types.int64) for value, kind in fields]
        listed = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words))
        kind = ir.FunctionType(ir.VoidType(), [listed.type])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), [listed])

    return types.void(types.int64, arguments), generate


def invoke_from_python(kernel: int, arguments: tuple[int, ...]) -> None:
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(kernel)
    function((ctypes.c_int64 * len(arguments))(*arguments))
