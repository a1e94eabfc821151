"""Vectors of float32 as wide as the host's registers. Arithmetic on them writes LLVM instructions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from bptt_engine.network.compiler import INT, inlined

_TRIPLE, _, _FEATURE_LIST = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = _FEATURE_LIST.split(",")
WIDTH = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
REGISTERS = 32 if WIDTH == 16 or _TRIPLE.startswith(("aarch64", "arm64")) else 16

LINE = 16
"""Floats in a cache line."""

FLOAT, _INT32 = ir.FloatType(), ir.IntType(32)
FLOATS, _INDICES = ir.VectorType(FLOAT, WIDTH), ir.VectorType(_INT32, WIDTH)

# tanh(x) = x P(x²) / Q(x²), a minimax fit of the relative error; highest power first.
# Up to the limit no rounding carries it past 1, which matters: a forget gate above 1 would grow a cell without end.
_TANH_LIMIT = 8.0
_TANH_P = (1.341982413e-08, 2.066126407e-05, 3.498996163e-03, 1.338398034e-01, 1.0)
_TANH_Q = (7.804730253e-07, 3.291038518e-04, 2.589020670e-02, 4.671730182e-01, 1.0)
_FLUSH_TO_ZERO, _DENORMALS_ARE_ZERO = 0x8000, 0x40  # Bits of x86's MXCSR register.


def _intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _pointer(builder: ir.IRBuilder, position: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.inttoptr(builder.shl(position, INT(2)), kind.as_pointer())


def _splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    single = builder.insert_element(ir.VectorType(scalar.type, WIDTH)(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(single, single, _INDICES([0] * WIDTH))


def emit_prefetch(builder: ir.IRBuilder, position: ir.Value) -> None:
    """Start fetching a line into the second cache. Any position is safe."""
    options = _INT32(0), _INT32(2), _INT32(1)  # To read, kept fairly long, and as data.
    _intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), _pointer(builder, position, FLOAT), *options)


def first(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """A mask of a vector's first `count` elements."""
    return builder.icmp_signed("<", _INDICES(list(range(WIDTH))), _splat(builder, builder.trunc(count, _INT32)))


def offset(builder: ir.IRBuilder, position: ir.Value, index: ir.Value | int, stride: ir.Value | int) -> ir.Value:
    """`position + index * stride`"""
    factors = [INT(factor) if isinstance(factor, int) else factor for factor in (index, stride)]
    return builder.add(position, builder.mul(*factors))


@dataclass(frozen=True)
class Vector:
    """Has the operators of a tensor that cells use. Only `fma` fuses, so rounding never depends on the optimizer."""

    builder: ir.IRBuilder
    value: ir.Value

    @classmethod
    def constant(cls, builder: ir.IRBuilder, number: float) -> Self:
        return cls(builder, FLOATS([float(number)] * WIDTH))

    @classmethod
    def broadcast(cls, builder: ir.IRBuilder, position: ir.Value) -> Self:
        return cls(builder, _splat(builder, builder.load(_pointer(builder, position, FLOAT))))

    @classmethod
    def load(cls, builder: ir.IRBuilder, position: ir.Value, mask: ir.Value | None = None) -> Self:
        """Masked-out elements are zero, and their memory is not touched."""
        source = _pointer(builder, position, FLOATS)
        if mask is None:
            return cls(builder, builder.load(source, align=4))
        name = f"llvm.masked.load.v{WIDTH}f32.p0"
        return cls(builder, _intrinsic(builder, name, FLOATS, source, _INT32(4), mask, FLOATS(None)))

    def store(self, position: ir.Value, mask: ir.Value | None = None) -> None:
        target = _pointer(self.builder, position, FLOATS)
        if mask is None:
            self.builder.store(self.value, target, align=4)
        else:
            name = f"llvm.masked.store.v{WIDTH}f32.p0"
            _intrinsic(self.builder, name, ir.VoidType(), self.value, target, _INT32(4), mask)

    def _operand(self, other: "Vector | float") -> ir.Value:
        return (other if isinstance(other, Vector) else Vector.constant(self.builder, other)).value

    def __add__(self, other: "Vector | float") -> "Vector":
        return Vector(self.builder, self.builder.fadd(self.value, self._operand(other)))

    def __sub__(self, other: "Vector | float") -> "Vector":
        return Vector(self.builder, self.builder.fsub(self.value, self._operand(other)))

    def __rsub__(self, other: float) -> "Vector":
        return Vector.constant(self.builder, other) - self

    def __mul__(self, other: "Vector | float") -> "Vector":
        return Vector(self.builder, self.builder.fmul(self.value, self._operand(other)))

    def __truediv__(self, other: "Vector") -> "Vector":
        return Vector(self.builder, self.builder.fdiv(self.value, other.value))

    def fma(self, factor: "Vector | float", addend: "Vector | float") -> "Vector":
        """`self * factor + addend`, in one instruction where the host has it."""
        operands = self.value, self._operand(factor), self._operand(addend)
        return Vector(self.builder, _intrinsic(self.builder, f"llvm.fmuladd.v{WIDTH}f32", FLOATS, *operands))

    def shuffle(self, other: "Vector", indices: Sequence[int]) -> "Vector":
        """Pick elements from this vector followed by `other`."""
        return Vector(self.builder, self.builder.shuffle_vector(self.value, other.value, _INDICES(list(indices))))

    def tanh(self) -> "Vector":
        return self._scaled_tanh(1.0)

    def sigmoid(self) -> "Vector":
        return self._scaled_tanh(0.5) + 0.5

    def _scaled_tanh(self, scale: float) -> "Vector":
        """`scale * tanh(scale * self)`, with the scale folded into the coefficients."""
        x = self._clamp(_TANH_LIMIT / scale)
        square = x * x

        def polynomial(coefficients: Sequence[float], factor: float) -> Vector:
            terms = [factor * term * scale ** (2 * power) for power, term in enumerate(reversed(coefficients))]
            total = Vector.constant(self.builder, terms.pop())
            while terms:
                total = total.fma(square, terms.pop())
            return total

        return x * polynomial(_TANH_P, scale * scale) / polynomial(_TANH_Q, 1.0)

    def _clamp(self, limit: float) -> "Vector":
        """NaN stays NaN, so that a damaged lane can be seen."""
        value = self.value
        for comparison, bound in (("<", self._operand(limit)), (">", self._operand(-limit))):
            value = self.builder.select(self.builder.fcmp_ordered(comparison, bound, value), bound, value)
        return Vector(self.builder, value)


@dataclass(frozen=True)
class Columns:
    """One vector's worth of columns, in rows of `size` floats that lie one after another."""

    builder: ir.IRBuilder
    size: ir.Value
    start: ir.Value
    mask: ir.Value | None

    def _at(self, position: ir.Value, row: int) -> ir.Value:
        return offset(self.builder, self.builder.add(position, self.start), row, self.size)

    def load(self, position: ir.Value, rows: int = 1) -> list[Vector]:
        return [Vector.load(self.builder, self._at(position, row), self.mask) for row in range(rows)]

    def store(self, position: ir.Value, rows: Sequence[Vector | float]) -> None:
        for row, value in enumerate(rows):
            vector = value if isinstance(value, Vector) else Vector.constant(self.builder, value)
            vector.store(self._at(position, row), self.mask)


def elementwise(body: Callable[..., None]) -> Any:
    """Make `body(columns, *positions)` callable from kernels as `body(size, *positions)`, over `size` columns."""

    def emit(builder: ir.IRBuilder, size: ir.Value, *positions: ir.Value) -> None:
        whole, rest = builder.and_(size, INT(-WIDTH)), builder.and_(size, INT(WIDTH - 1))
        with cgutils.for_range_slice(builder, INT(0), whole, INT(WIDTH)) as (start, _):
            body(Columns(builder, size, start, None), *positions)
        with builder.if_then(cgutils.is_not_null(builder, rest)):
            body(Columns(builder, size, whole, first(builder, rest)), *positions)

    return inlined(emit)


@elementwise
def copy(columns: Columns, target: ir.Value, source: ir.Value) -> None:
    columns.store(target, columns.load(source))


@elementwise
def fill(columns: Columns, target: ir.Value, number: ir.Value) -> None:
    builder = columns.builder
    columns.store(target, [Vector(builder, _splat(builder, builder.sitofp(number, FLOAT)))])


@inlined
def prefetch(builder: ir.IRBuilder, size: ir.Value, position: ir.Value) -> None:
    with cgutils.for_range_slice(builder, INT(0), size, INT(LINE)) as (start, _):
        emit_prefetch(builder, builder.add(position, start))


@inlined
def flush_denormals(builder: ir.IRBuilder, saved: ir.Value) -> None:
    """Treat numbers under 1e-38 as zero until `restore_denormals`; two floats at `saved` are used until then.

    Vanishing gradients pass through that range, where many x86 processors are a hundred times slower.
    """
    if _TRIPLE.startswith("x86_64"):
        before, during = (_pointer(builder, offset(builder, saved, slot, 1), _INT32) for slot in range(2))
        _intrinsic(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), before)
        builder.store(builder.or_(builder.load(before), _INT32(_FLUSH_TO_ZERO | _DENORMALS_ARE_ZERO)), during)
        _intrinsic(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), during)


@inlined
def restore_denormals(builder: ir.IRBuilder, saved: ir.Value) -> None:
    if _TRIPLE.startswith("x86_64"):
        _intrinsic(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), _pointer(builder, saved, _INT32))
