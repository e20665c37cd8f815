"""Write a kernel as Python that runs once, at compile time, and leaves LLVM vector code behind.

A dense block of 3 by 3 has nothing to vectorise, so each lane of a vector works on a block of its
own. Tracing unrolls exactly the loops we choose and skips Numba's type inference, which would
take most of the compile time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

INDEX = ir.IntType(64)
INT32 = ir.IntType(32)
VECTOR_BYTES = 32

# Larger blocks don't fit the registers, and unrolling their n³ operations compiles slowly.
LARGEST_UNROLLED = 8


class Value:
    """An integer, or a vector of reals or of truth values, that the kernel computes."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder = builder
        self.raw = raw

    def _like(self, other: "Value | float") -> Any:
        return other.raw if isinstance(other, Value) else ir.Constant(self.raw.type, other)

    def _arithmetic(self, name: str, other: "Value | float") -> "Value":
        if self.raw.type == INDEX:
            raw = getattr(self.builder, name)(self.raw, self._like(other))
        else:
            raw = getattr(self.builder, "f" + name)(self.raw, self._like(other), flags=["contract"])
        return Value(self.builder, raw)

    def _compare(self, sign: str, other: "Value | float") -> "Value":
        compare = self.builder.icmp_signed if self.raw.type == INDEX else self.builder.fcmp_ordered
        return Value(self.builder, compare(sign, self.raw, self._like(other)))

    def _call(self, name: str) -> "Value":
        kind = self.raw.type
        function = cgutils.get_or_insert_function(
            self.builder.module,
            ir.FunctionType(kind, [kind]),
            f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}",
        )
        return Value(self.builder, self.builder.call(function, [self.raw]))

    def __add__(self, other: "Value | float") -> "Value":
        return self._arithmetic("add", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._arithmetic("mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: "Value | float") -> "Value":
        return self._arithmetic("sub", other)

    def __truediv__(self, other: "Value") -> "Value":
        return self._arithmetic("div", other)

    def __divmod__(self, other: "Value") -> "tuple[Value, Value]":
        quotient = self._arithmetic("udiv", other)
        return quotient, self - quotient * other

    def __gt__(self, other: "Value | float") -> "Value":
        return self._compare(">", other)

    def equals(self, other: "Value | float") -> "Value":
        return self._compare("==", other)

    def __or__(self, other: "Value") -> "Value":
        return Value(self.builder, self.builder.or_(self.raw, other.raw))

    def __and__(self, other: "Value") -> "Value":
        return Value(self.builder, self.builder.and_(self.raw, other.raw))

    def __invert__(self) -> "Value":
        return Value(self.builder, self.builder.not_(self.raw))

    def __abs__(self) -> "Value":
        return self._call("fabs")

    def sqrt(self) -> "Value":
        return self._call("sqrt")

    def is_finite(self) -> "Value":
        return abs(self)._compare("<", float("inf"))

    def choose(self, if_true: "Value | float", if_false: "Value") -> "Value":
        """Pick lane by lane, by this mask."""
        return Value(
            self.builder, self.builder.select(self.raw, if_false._like(if_true), if_false.raw)
        )

    def any(self) -> "Value":
        """Return whether this mask holds in some lane."""
        bits = self.builder.bitcast(self.raw, ir.IntType(self.raw.type.count))
        return Value(self.builder, self.builder.icmp_unsigned("!=", bits, bits.type(0)))


Index = Value | int


class Code:
    """The kernel being written, for blocks of `size` with reals of `itemsize` bytes."""

    def __init__(self, builder: Any, itemsize: int, size: int) -> None:
        self.builder = builder
        self.lanes = VECTOR_BYTES // itemsize
        self.real = ir.DoubleType() if itemsize == 8 else ir.FloatType()
        self.vector = ir.VectorType(self.real, self.lanes)
        self.unrolled = size <= LARGEST_UNROLLED
        self.rejected = cgutils.alloca_once_value(builder, cgutils.false_bit)

    def index(self, index: Index) -> Value:
        return index if isinstance(index, Value) else Value(self.builder, INDEX(index))

    def number(self, number: Value | float) -> Value:
        """Return a constant or an integer as a real in every lane."""
        if not isinstance(number, Value):
            return Value(self.builder, self.vector(float(number)))
        real = self.builder.sitofp(number.raw, self.real)
        return Value(self.builder, self.pack([real] * self.lanes))

    def pack(self, scalars: list[Any]) -> Any:
        vector = ir.VectorType(scalars[0].type, len(scalars))(ir.Undefined)
        for lane, scalar in enumerate(scalars):
            vector = self.builder.insert_element(vector, scalar, INT32(lane))
        return vector

    def loop(self, start: Index, stop: Index) -> Iterator[Value]:
        """Trace the body once, as a loop. Only a Tile carries values out of it."""
        first, last = self.index(start).raw, self.index(stop).raw
        with cgutils.for_range_slice(self.builder, first, last, INDEX(1)) as (index, _):
            yield Value(self.builder, index)
        # LLVM's own unrolling of these short loops costs compile time and gains nothing.
        module = self.builder.module
        hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        identity = module.add_metadata([ir.MetaDataString(module, str(len(module.metadata)))])
        identity.operands = (identity, hint)
        index.incomings[-1][1].terminator.set_metadata("llvm.loop", identity)

    def span(self, start: Index, stop: Index) -> Iterator[Index]:
        """Count through a range, unrolled for small blocks and as a loop for large ones."""
        if self.unrolled and isinstance(start, int) and isinstance(stop, int):
            return iter(range(start, stop))
        return self.loop(start, stop)

    @contextmanager
    def skippable(self, mask: Value) -> Iterator[None]:
        """Trace work that changes nothing outside `mask`. Only large blocks repay a branch."""
        if self.unrolled:
            yield
        else:
            with self.builder.if_then(mask.any().raw):
                yield

    def reject(self, mask: Value) -> None:
        """Make the kernel return True, for invalid input, if `mask` holds in any lane."""
        before = self.builder.load(self.rejected)
        self.builder.store(self.builder.or_(before, mask.any().raw), self.rejected)


class Tile:
    """A matrix of vectors, holding one block per lane, in registers or on the stack."""

    def __init__(self, code: Code, rows: int, columns: int) -> None:
        self._code = code
        self._columns = columns
        self._entries = cgutils.alloca_once(code.builder, code.vector, size=rows * columns)

    def _address(self, place: tuple[Index, Index]) -> Any:
        offset = self._code.index(place[0] * self._columns + place[1])
        return self._code.builder.gep(self._entries, [offset.raw], inbounds=True)

    def __getitem__(self, place: tuple[Index, Index]) -> Value:
        return Value(self._code.builder, self._code.builder.load(self._address(place)))

    def __setitem__(self, place: tuple[Index, Index], value: Value) -> None:
        self._code.builder.store(value.raw, self._address(place))


class Variable:
    """One vector that can change inside a loop."""

    def __init__(self, code: Code, value: Value) -> None:
        self._tile = Tile(code, 1, 1)
        self.value = value

    @property
    def value(self) -> Value:
        return self._tile[0, 0]

    @value.setter
    def value(self, value: Value) -> None:
        self._tile[0, 0] = value
