"""AMX's tile instructions, and plain loops that do the same on any CPU."""

from llvmlite import ir

from rgat_bench.backends.fused.cpu.engines import LINE
from rgat_bench.backends.fused.cpu.kernels.code import F32, I8, I16, I32, I64, Address, Code, Value
from rgat_bench.backends.fused.cpu.kernels.code import call as call_llvm
from rgat_bench.backends.fused.cpu.kernels.instructions import plain_dot

TILE_ROWS = 16
TILE_BYTES = TILE_ROWS * LINE
_REGISTERS = 8
_DOTS = {"int8": "tdpbssd", "bf16": "tdpbf16ps", "fp16": "tdpfp16ps"}
# The configuration holds a palette, each register's bytes per row, and each register's row count.
_WIDTHS_AT, _HEIGHTS_AT = 16, 48


class TileUnit:
    """Drives eight registers of 16 rows of 64 bytes. Each thread configures its own."""

    def __init__(self, code: Code) -> None:
        self._code, self._configuration = code, code.memory(LINE)
        self._configuration.store(code.constant(0, I8, LINE))
        self._configuration.store(code.constant(1, I8))
        (self._configuration + _WIDTHS_AT).store(code.constant(LINE, I16, _REGISTERS))
        (self._configuration + _HEIGHTS_AT).store(code.constant(TILE_ROWS, I8, _REGISTERS))
        self._configure()

    def _configure(self) -> None:
        self._emit("ldtilecfg", self._configuration.ir)

    def zero(self, register: int) -> None:
        self._emit("tilezero", I8(register))

    def load(self, register: int, address: Address, stride: Value, reused: bool) -> None:
        """Loads a tile. Unless it is `reused`, a hint lets the L1 cache evict it early."""
        name = "tileloadd64" if reused else "tileloaddt164"
        self._emit(name, I8(register), address.ir, stride.ir)

    def store(self, register: int, address: Address, stride: Value) -> None:
        self._emit("tilestored64", I8(register), address.ir, stride.ir)

    def dot(self, operand: str, total: int, rows: int, weights: int) -> None:
        self._emit(_DOTS[operand], I8(total), I8(rows), I8(weights))

    def release(self) -> None:
        """Spares the operating system from saving the registers at each context switch."""
        self._emit("tilerelease")

    def _emit(self, name: str, *arguments: object) -> None:
        call_llvm(self._code.builder, f"llvm.x86.{name}", ir.VoidType(), *arguments)


class LoweredTileUnit(TileUnit):
    """Keeps the registers in memory, and takes their heights from the same configuration."""

    def _configure(self) -> None:
        self._registers = self._code.memory(_REGISTERS * TILE_BYTES)

    def zero(self, register: int) -> None:
        with self._code.loop(TILE_ROWS) as row:
            self._row(register, row).store(self._code.constant(0, I8, LINE))

    def load(self, register: int, address: Address, stride: Value, reused: bool) -> None:
        with self._code.loop(self._height(register)) as row:
            self._row(register, row).store((address + row * stride).load(I8, LINE))

    def store(self, register: int, address: Address, stride: Value) -> None:
        with self._code.loop(self._height(register)) as row:
            (address + row * stride).store(self._row(register, row).load(I8, LINE))

    def dot(self, operand: str, total: int, rows: int, weights: int) -> None:
        code, lanes = self._code, LINE // 4
        with code.loop(self._height(total)) as row, code.loop(self._height(weights)) as word:
            sums = self._row(total, row).load(I32 if operand == "int8" else F32, lanes)
            a = (self._row(rows, row) + 4 * word).load(I32).repeated(lanes)
            b = self._row(weights, word).load(I32, lanes)
            self._row(total, row).store(plain_dot(operand, sums, a, b))

    def release(self) -> None:
        pass

    def _row(self, register: int, row: Value) -> Address:
        return self._registers + register * TILE_BYTES + row * LINE

    def _height(self, register: int) -> Value:
        return (self._configuration + _HEIGHTS_AT + register).load(I8).to(I64)
