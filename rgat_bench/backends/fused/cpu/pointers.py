"""Gives compiled code C's pointers, to numbers and to records that Python lays out.

A record is a named tuple whose fields are integers, other records, or addresses, which are
annotated with what they point to. `pointer.field` and `pointer[n]` read and write in place, and
assigning to a record copies it. In arithmetic a pointer is its address, so offsets are in bytes.
"""

import ctypes
import mmap
import operator
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, get_args

import numpy as np
from llvmlite import ir
from numba import from_dtype, njit, types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_cast,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    overload,
    register_model,
)
from numba.np.arrayobj import populate_array

from rgat_bench.backends.fused.cpu import guards

Address = Annotated[int, "address"]
"""Points to bytes or to a kernel. Compiled code sees an integer."""
Flag = Annotated[int, "flag"]
Floats = Annotated[int, np.float32]
Int32s = Annotated[int, np.int32]
Int64s = Annotated[int, np.int64]
_WORD = ir.IntType(64)

# Counting references to arrays would cost more than some kernels do.
compiled = njit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


@cache
def layout_of(kind: type) -> np.dtype:
    if not _is_record(kind):
        return np.dtype(kind)
    fields = kind.__annotations__.items()
    return np.dtype([(name, layout_of(of if _is_record(of) else np.int64)) for name, of in fields])


def records(kind: type, items: Sequence[Any]) -> np.ndarray:
    for item in items if guards.is_checking() else ():
        _check_fields(item)
    return np.array(items, layout_of(kind))


def address_of(array: np.ndarray) -> int:
    """Asks for a writable buffer if it can, which takes a third of the time of `array.ctypes`."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return array.ctypes.data


def _check_fields(record: Any) -> None:
    """Notices a count in place of an address, and the like."""
    for name, annotation in type(record).__annotations__.items():
        value = getattr(record, name)
        if _is_record(annotation):
            _check_fields(value)
            continue
        is_flag = annotation == Flag
        is_address = not is_flag and annotation is not int
        if (is_flag and value not in (0, 1)) or (is_address and value and value < mmap.PAGESIZE):
            wanted = "a flag" if is_flag else "an address"
            raise guards.MemoryFaultError(
                f"{type(record).__name__}.{name} is {value}, not {wanted}"
            )


def _is_record(kind: object) -> bool:
    return hasattr(kind, "_fields")


class _Pointer(types.Type):
    def __init__(self, element: type) -> None:
        self.element = element
        super().__init__(f"{element.__name__}*")

    @property
    def key(self) -> type:
        return self.element

    @property
    def item(self) -> Any:
        """A record stays where it is, so its value is its address."""
        return self if _is_record(self.element) else from_dtype(layout_of(self.element))

    def field(self, name: str) -> Any:
        annotation = self.element.__annotations__[name]
        if annotation in (int, Address, Flag):
            return types.int64
        return _Pointer(annotation if _is_record(annotation) else get_args(annotation)[1])

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return Conversion.safe if other == types.int64 else None

    def can_convert_from(self, context: Any, other: Any) -> Any:
        is_own_tuple = getattr(other, "instance_class", None) is self.element
        return Conversion.safe if is_own_tuple or isinstance(other, types.Integer) else None

    def unify(self, context: Any, other: Any) -> Any:
        return self if isinstance(other, types.Integer) else None


@register_model(_Pointer)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _WORD)


@infer_getattr
class _Fields(AttributeTemplate):
    key = _Pointer

    def generic_resolve(self, pointer: _Pointer, name: str) -> Any:
        return pointer.field(name) if name in getattr(pointer.element, "_fields", ()) else None


def _place_of(builder: Any, pointer: _Pointer, address: Any, name: str) -> tuple[Any, type]:
    """Returns a field's address, and what is stored there."""
    annotation = pointer.element.__annotations__[name]
    fields: Any = layout_of(pointer.element).fields
    place = builder.add(address, _WORD(fields[name][1]))
    return place, annotation if _is_record(annotation) else np.int64


def _load(context: Any, builder: Any, address: Any, kind: type) -> Any:
    if _is_record(kind):
        return address
    stored = context.get_data_type(_Pointer(kind).item)
    return builder.load(builder.inttoptr(address, stored.as_pointer()))


def _store(builder: Any, address: Any, kind: type, value: Any) -> None:
    if _is_record(kind):
        words = ir.ArrayType(_WORD, layout_of(kind).itemsize // 8)
        value = builder.load(builder.inttoptr(value, words.as_pointer()))
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()))


@lower_getattr_generic(_Pointer)
def _get_field(context: Any, builder: Any, pointer: _Pointer, address: Any, name: str) -> Any:
    return _load(context, builder, *_place_of(builder, pointer, address, name))


@lower_setattr_generic(_Pointer)
def _set_field(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    _store(builder, *_place_of(builder, signature.args[0], values[0], name), values[1])


@lower_cast(_Pointer, types.Integer)
def _as_address(context: Any, builder: Any, given: Any, wanted: Any, value: Any) -> Any:
    return value


@lower_cast(types.Integer, _Pointer)
def _as_pointer(context: Any, builder: Any, given: Any, wanted: Any, value: Any) -> Any:
    return context.cast(builder, value, given, types.int64)


@lower_cast(types.BaseNamedTuple, _Pointer)
def _on_the_stack(context: Any, builder: Any, given: Any, pointer: _Pointer, value: Any) -> Any:
    words = layout_of(pointer.element).itemsize // 8
    address = builder.ptrtoint(cgutils.alloca_once(builder, _WORD, words), _WORD)
    members = cgutils.unpack_tuple(builder, value)
    for name, kind, member in zip(given.fields, given, members, strict=True):
        converted = context.cast(builder, member, kind, pointer.field(name))
        _store(builder, *_place_of(builder, pointer, address, name), converted)
    return address


def _item_address(builder: Any, pointer: _Pointer, address: Any, index: Any) -> Any:
    """Steps with a pointer, and not with integers, so that LLVM can vectorise loops."""
    item = ir.ArrayType(ir.IntType(8), layout_of(pointer.element).itemsize)
    first = builder.inttoptr(address, item.as_pointer())
    return builder.ptrtoint(builder.gep(first, [index], inbounds=True), _WORD)


@intrinsic
def _item(typing_context: Any, pointer: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _load(context, builder, _item_address(builder, pointer, *values), pointer.element)

    return pointer.item(pointer, types.int64), generate


@intrinsic
def _set_item(typing_context: Any, pointer: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _store(builder, _item_address(builder, pointer, *values[:2]), pointer.element, values[2])

    return types.void(pointer, types.int64, pointer.item), generate


@overload(operator.getitem)
def _getitem(pointer, index):  # type: ignore[no-untyped-def]  # Numba compares the signatures
    return (lambda pointer, index: _item(pointer, index)) if isinstance(pointer, _Pointer) else None


@overload(operator.setitem)
def _setitem(pointer, index, value):  # type: ignore[no-untyped-def]
    if isinstance(pointer, _Pointer):
        return lambda pointer, index, value: _set_item(pointer, index, value)
    return None


@overload(bool)
def _is_set(pointer):  # type: ignore[no-untyped-def]
    return (lambda pointer: pointer != 0) if isinstance(pointer, _Pointer) else None


def _class_of(kind: Any) -> type:
    return getattr(kind, "instance_class", None) or np.dtype(str(kind.instance_type)).type


@intrinsic
def at(typing_context: Any, kind: Any, address: Any) -> Any:
    """Points to records or numbers: `at(Rows, address)`, or `at(np.float32, address)`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if isinstance(address, types.RawPointer):
            return builder.ptrtoint(values[1], _WORD)
        return context.cast(builder, values[1], address, types.int64)

    return _Pointer(_class_of(kind))(kind, address), generate


@intrinsic
def size_of(typing_context: Any, kind: Any) -> Any:
    return types.int64(kind), lambda *_: _WORD(layout_of(_class_of(kind)).itemsize)


@intrinsic
def start_of(typing_context: Any, array: Any) -> Any:
    """Points to a contiguous array's first element."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, _WORD)

    return _Pointer(np.dtype(str(array.dtype)).type)(array), generate


@intrinsic
def as_array(typing_context: Any, pointer: Any, count: Any) -> Any:
    """Views numbers as an array that owns nothing."""
    kind = types.Array(pointer.item, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        size = layout_of(pointer.element).itemsize
        data = builder.inttoptr(values[0], array.data.type)
        populate_array(array, data, [values[1]], [_WORD(size)], _WORD(size), None)
        return array._getvalue()

    return kind(pointer, types.int64), generate
