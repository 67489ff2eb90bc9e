"""Writes LLVM's vector code with Python's operators.

A kernel is a Python function that runs once, when it is compiled. Its own loops and conditions are
unrolled and decided then; `Code.loop` and `Code.when` are the ones that run with the data.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = _FLOATS = ir.HalfType(), ir.FloatType(), ir.DoubleType()
_BYTES = {I8: 1, I16: 2, I32: 4, I64: 8, F16: 2, F32: 4, F64: 8}
Vector = ir.VectorType


def _operator(on_integers: str | None, on_floats: str | None = None) -> Callable[..., "Value"]:
    def apply(self: "Value", other: "Value | float") -> "Value":
        name = on_floats if self.is_float else on_integers
        return self.derive(getattr(self.builder, name or "")(self.ir, self.like(other).ir))

    return apply


def _comparison(symbol: str) -> Callable[..., "Value"]:
    def apply(self: "Value", other: "Value | float") -> "Value":
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self.derive(compare(symbol, self.ir, self.like(other).ir))

    return apply


class Value:
    """A number or a vector. The right operand of an operator takes the type of the left one."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.ir = value
        self.type = value.type
        self.element = getattr(self.type, "element", self.type)
        self.lanes = getattr(self.type, "count", 0)
        self.is_float = self.element in _FLOATS

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __truediv__ = _operator(None, "fdiv")
    __floordiv__ = _operator("sdiv")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")

    def __getitem__(self, lane: int) -> "Value":
        return self.derive(self.builder.extract_element(self.ir, I32(lane)))

    def with_lane(self, lane: int, value: "Value") -> "Value":
        return self.derive(self.builder.insert_element(self.ir, value.ir, I32(lane)))

    def derive(self, value: Any) -> "Value":
        return Value(self.builder, value)

    def like(self, other: "Value | float") -> "Value":
        if not isinstance(other, Value):
            return self.derive(self.type(other))
        return other.repeated(self.lanes) if self.lanes and not other.lanes else other

    def repeated(self, lanes: int) -> "Value":
        one = self.builder.insert_element(Vector(self.type, 1)(None), self.ir, I32(0))
        return self.derive(one).pick([0] * lanes)

    def pick(self, lanes: Iterable[int], second: "Value | None" = None) -> "Value":
        """Shuffles by lane number. The lanes of `second` are numbered after this vector's."""
        mask = Vector(I32, len(lanes := list(lanes)))(lanes)
        return self.derive(self.builder.shuffle_vector(self.ir, (second or self).ir, mask))

    def view(self, element: Any) -> "Value":
        """Reinterprets the bits as elements of another type."""
        lanes = self.lanes * _BYTES[self.element] // _BYTES.get(element, 2)
        kind = Vector(element, lanes) if lanes else element
        return self.derive(self.builder.bitcast(self.ir, kind))

    def to(self, element: Any) -> "Value":
        """Converts the values to another type. Integers are signed, and floats are truncated."""
        if element == self.element:
            return self
        is_wider = _BYTES[element] > _BYTES[self.element]
        to_float = element in _FLOATS
        if self.is_float != to_float:
            name = "sitofp" if to_float else "fptosi"
        else:
            name = (("trunc", "sext"), ("fptrunc", "fpext"))[to_float][is_wider]
        kind = Vector(element, self.lanes) if self.lanes else element
        return self.derive(getattr(self.builder, name)(self.ir, kind))

    def choose(self, if_true: "Value", if_false: "Value | float") -> "Value":
        return self.derive(self.builder.select(self.ir, if_true.ir, if_true.like(if_false).ir))

    def at_most(self, limit: "Value | float") -> "Value":
        """Like `at_least`, this keeps a NaN."""
        return (self > limit).choose(self.like(limit), self)

    def at_least(self, limit: "Value | float") -> "Value":
        return (self < limit).choose(self.like(limit), self)

    def largest(self) -> "Value":
        half = self.lanes // 2
        if not half:
            return self[0]
        return self.pick(range(half)).at_least(self.pick(range(half, 2 * half))).largest()

    def total(self) -> "Value":
        half = self.lanes // 2
        if not half:
            return self[0]
        return (self.pick(range(half)) + self.pick(range(half, 2 * half))).total()

    def plus_product(self, a: "Value", b: "Value") -> "Value":
        name = f"llvm.fmuladd.v{self.lanes}f32"
        return self.derive(call(self.builder, name, self.type, a.ir, self.like(b).ir, self.ir))


class Address:
    """A pointer whose offsets are in bytes."""

    def __init__(self, builder: Any, pointer: Any) -> None:
        self._builder = builder
        self.ir = pointer

    @classmethod
    def of(cls, number: Value) -> "Address":
        return cls(number.builder, number.builder.inttoptr(number.ir, I8.as_pointer()))

    def __add__(self, offset: Value | int) -> "Address":
        index = offset.ir if isinstance(offset, Value) else I64(offset)
        return Address(self._builder, self._builder.gep(self.ir, [index]))

    def load(self, element: Any, lanes: int = 0) -> Value:
        pointer = self._as(Vector(element, lanes) if lanes else element)
        return Value(self._builder, self._builder.load(pointer, align=1))

    def store(self, value: Value) -> None:
        self._builder.store(value.ir, self._as(value.type), align=1)

    def entry(self, index: Value | int) -> "Address":
        """Loads an entry from the array of addresses that starts here."""
        return Address.of((self + 8 * index).load(I64))

    def prefetch(self, level: int) -> None:
        """Prefetches the line into this level of cache. An address out of range is harmless."""
        hints = I32(0), I32(4 - level), I32(1)
        call(self._builder, "llvm.prefetch.p0", ir.VoidType(), self.ir, *hints)

    def _as(self, kind: Any) -> Any:
        return self._builder.bitcast(self.ir, kind.as_pointer())


class Variable:
    """Carries a value through a loop. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._builder = first.builder
        self._slot = cgutils.alloca_once(first.builder, first.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.ir, self._slot)


class Code:
    """Emits the constants, stack memory and control flow of the function being generated."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def constant(self, number: Any, element: Any = I64, lanes: int = 0) -> Value:
        return Value(self.builder, (Vector(element, lanes) if lanes else element)(number))

    def memory(self, size: int, stays_in_memory: bool = False) -> Address:
        """Otherwise LLVM may hold it in registers, and copy the spilt ones around every loop."""
        slot = cgutils.alloca_once(self.builder, I8, size)
        slot.align = 64
        if stays_in_memory:  # empty assembly hides where the pointer comes from
            slot = self.builder.asm(
                ir.FunctionType(slot.type, [slot.type]), "", "=r,0", [slot], False
            )
        return Address(self.builder, slot)

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, end)
        self.builder.position_at_end(body)
        yield
        # The kernels are unrolled to fit the registers, and more unrolling would spill them.
        module = self.builder.module
        option = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        loop = ir.MDValue(module, [], name=str(len(module.metadata)))
        loop.operands = (loop, option)
        self.builder.branch(test).set_metadata("llvm.loop", loop)
        self.builder.position_at_end(end)

    @contextmanager
    def loop(self, stop: Value | int, step: int = 1) -> Iterator[Value]:
        counter = Variable(self.constant(0))
        with self.repeat_while(lambda: counter.value < stop):
            yield counter.value
            counter.value += step

    def when(self, condition: Value) -> Any:
        return self.builder.if_then(condition.ir)

    def smallest_that_holds(self, count: Value, sizes: Sequence[int]) -> Iterator[int]:
        """Emits the caller's loop body once per size. Only the smallest that holds `count` runs.

        The sizes must ascend. The last also runs for any larger count.
        """
        for smaller, size in zip([0, *sizes], sizes, strict=False):
            fits = count > smaller if size == sizes[-1] else (count > smaller) & (count <= size)
            with self.when(fits):
                yield size


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)
