"""Numbers in a kernel: Python operators on them write LLVM instructions.

A Value is a scalar, or a vector with one lane for each block or cell. Operands of different kinds
are promoted as in torch: a scalar is spread over the lanes and takes the vector's precision, and
integers give way to reals. Products and sums may fuse, but nothing is reordered.
"""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from llvmlite import ir

from petsctorch.codegen.cpu.processor import VECTOR_BYTES

if TYPE_CHECKING:
    from petsctorch.codegen.cpu.code import Code

_BITS = {
    "bool": 1,
    "uint8": 8,
    "int16": 16,
    "int32": 32,
    "int64": 64,
    "float32": 32,
    "float64": 64,
}
_INT32 = ir.IntType(32)


class Kind(NamedTuple):
    """A dtype, by its NumPy name, and a number of lanes. One lane is a scalar."""

    dtype: str
    width: int = 1

    @classmethod
    def native(cls, dtype: str) -> Self:
        """Return the kind that fills one of this processor's registers."""
        return cls(dtype, VECTOR_BYTES // cls(dtype).itemsize)

    @property
    def itemsize(self) -> int:
        return max(_BITS[self.dtype] // 8, 1)

    @property
    def is_real(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def llvm(self) -> ir.Type:
        return _llvm_type(self)

    @property
    def suffix(self) -> str:
        """As in the names of LLVM's intrinsics."""
        return f"v{self.width}" * (self.width > 1) + f"{'if'[self.is_real]}{_BITS[self.dtype]}"

    def of(self, dtype: str) -> "Kind":
        return Kind(dtype, self.width)


INDEX, TRUTH = Kind("int64"), Kind("bool")


@functools.cache
def _llvm_type(kind: Kind) -> ir.Type:
    reals = {"float64": ir.DoubleType(), "float32": ir.FloatType()}
    element = reals.get(kind.dtype) or ir.IntType(_BITS[kind.dtype])
    return element if kind.width == 1 else ir.VectorType(element, kind.width)


class Value:
    """A number that the kernel computes. Comparisons give masks, and are false on NaN."""

    __slots__ = ("code", "kind", "raw")

    def __init__(self, code: "Code", raw: Any, kind: Kind) -> None:
        self.code, self.raw, self.kind = code, raw, kind

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only when the kernel runs; use code.when or where")

    def __eq__(self, other: object) -> bool:
        raise TypeError("a Value is known only when the kernel runs; use equals or differs")

    def to(self, kind: Kind | str) -> "Value":
        """Convert to another dtype, and spread a scalar over lanes. Reals are cut towards zero."""
        kind = self.kind.of(kind) if isinstance(kind, str) else kind
        if kind == self.kind:
            return self
        builder, raw, own = self.code.builder, self.raw, self.kind
        if kind.dtype != own.dtype:
            raw = getattr(builder, _conversion(own, kind))(raw, own.of(kind.dtype).llvm)
        if kind.width != own.width:
            assert own.width == 1, f"{own} does not fit {kind}"
            first = builder.insert_element(kind.llvm(ir.Undefined), raw, _INT32(0))
            raw = builder.shuffle_vector(first, first, ir.VectorType(_INT32, kind.width)(None))
        return Value(self.code, raw, kind)

    def bits_as(self, dtype: str) -> "Value":
        kind = self.kind.of(dtype)
        return Value(self.code, self.code.builder.bitcast(self.raw, kind.llvm), kind)

    def __add__(self, other: "Number") -> "Value":
        return _operation("fadd", "add", self, other)

    def __sub__(self, other: "Number") -> "Value":
        return _operation("fsub", "sub", self, other)

    def __mul__(self, other: "Number") -> "Value":
        return _operation("fmul", "mul", self, other)

    def __truediv__(self, other: "Number") -> "Value":
        return _operation("fdiv", "", self, other)

    def __floordiv__(self, other: "Index") -> "Value":
        """For integers that are not negative, as is `%`."""
        return _operation("", "udiv", self, other)

    def __mod__(self, other: "Index") -> "Value":
        return _operation("", "urem", self, other)

    def __lshift__(self, other: "Index") -> "Value":
        return _operation("", "shl", self, other)

    def __rshift__(self, other: "Index") -> "Value":
        return _operation("", "ashr", self, other)

    def __and__(self, other: "Index") -> "Value":
        return _operation("", "and_", self, other)

    def __or__(self, other: "Index") -> "Value":
        return _operation("", "or_", self, other)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __rsub__(self, other: float) -> "Value":
        return _operation("fsub", "sub", other, self)

    def __rtruediv__(self, other: float) -> "Value":
        return _operation("fdiv", "", other, self)

    def __neg__(self) -> "Value":
        negate = self.code.builder.fneg if self.kind.is_real else self.code.builder.neg
        return Value(self.code, negate(self.raw), self.kind)

    def __invert__(self) -> "Value":
        return Value(self.code, self.code.builder.not_(self.raw), self.kind)

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs") if self.kind.is_real else maximum(self, -self)

    def __lt__(self, other: "Number") -> "Value":
        return self._compared("<", other)

    def __le__(self, other: "Number") -> "Value":
        return self._compared("<=", other)

    def __gt__(self, other: "Number") -> "Value":
        return self._compared(">", other)

    def __ge__(self, other: "Number") -> "Value":
        return self._compared(">=", other)

    def equals(self, other: "Number") -> "Value":
        return self._compared("==", other)

    def differs(self, other: "Number") -> "Value":
        """The opposite of `equals`, and so true on NaN."""
        return ~self.equals(other)

    def _compared(self, sign: str, other: "Number") -> "Value":
        a, b = alike(self.code, self, other)
        builder = self.code.builder
        compare = builder.fcmp_ordered if a.kind.is_real else builder.icmp_signed
        compare = builder.icmp_unsigned if a.kind.dtype in ("bool", "uint8") else compare
        return Value(self.code, compare(sign, a.raw, b.raw), a.kind.of("bool"))

    def is_finite(self) -> "Value":
        return abs(self) < math.inf

    def sqrt(self) -> "Value":
        return self.intrinsic("sqrt")

    def intrinsic(self, name: str, *others: "Number") -> "Value":
        """Apply one of LLVM's functions from reals to a real, such as "rint" or "fma"."""
        first, *rest = alike(self.code, self, *others)
        operands = [operand.raw for operand in (first, *rest)]
        raw = self.code.external(f"llvm.{name}.{first.kind.suffix}", first.kind.llvm, *operands)
        return Value(self.code, raw, first.kind)

    def any(self) -> "Value":
        """Say whether this mask holds in some lane."""
        bits = self.code.builder.bitcast(self.raw, ir.IntType(self.kind.width))
        return Value(self.code, self.code.builder.icmp_unsigned("!=", bits, bits.type(0)), TRUTH)

    def lane(self, lane: "Index") -> "Value":
        if self.kind.width == 1:
            return self
        raw = self.code.builder.extract_element(self.raw, self.code.value(lane).raw)
        return Value(self.code, raw, Kind(self.kind.dtype))

    def lanes(self) -> list["Value"]:
        return [self.lane(lane) for lane in range(self.kind.width)]

    def shuffled(self, picks: Sequence[int], following: "Value | None" = None) -> "Value":
        """Return the lanes `picks`, where those of `following` are numbered after this one's."""
        if self.kind.width == 1 or len(picks) == 1:
            lanes = self.lanes() + ([] if following is None else following.lanes())
            return joined([lanes[pick] for pick in picks])
        second = self if following is None else following
        order = ir.VectorType(_INT32, len(picks))(list(picks))
        raw = self.code.builder.shuffle_vector(self.raw, second.raw, order)
        return Value(self.code, raw, Kind(self.kind.dtype, len(picks)))


Number = Value | float
Index = Value | int


def _conversion(source: Kind, target: Kind) -> str:
    assert target.dtype != "bool", "compare with zero to get a mask"
    wider, signed = _BITS[target.dtype] > _BITS[source.dtype], source.dtype.startswith("int")
    if source.is_real:
        return ("fpext" if wider else "fptrunc") if target.is_real else "fptosi"
    if target.is_real:
        return "sitofp" if signed else "uitofp"
    return ("sext" if signed else "zext") if wider else "trunc"


def alike(code: "Code", *numbers: Number) -> list[Value]:
    """Return the numbers as Values of the kind that they promote to."""
    kinds = {number.kind for number in numbers if isinstance(number, Value)} or {INDEX}
    kind = max(kinds, key=lambda kind: (kind.is_real, kind.width > 1, _BITS[kind.dtype]))
    kind = Kind(kind.dtype, max(each.width for each in kinds))
    if not kind.is_real and any(isinstance(number, float) for number in numbers):
        kind = kind.of("float64")
    return [code.value(number, kind) for number in numbers]


def _code_of(*numbers: Number) -> "Code | None":
    return next((number.code for number in numbers if isinstance(number, Value)), None)


def _operation(on_reals: str, on_integers: str, first: Number, second: Number) -> Value:
    code = _code_of(first, second)
    assert code is not None
    a, b = alike(code, first, second)
    name = on_reals if a.kind.is_real else on_integers
    assert name, f"{on_reals or on_integers} does not take {a.kind.dtype}"
    wraps = name in ("add", "sub", "mul")
    flags = ["contract"] * code.may_fuse if a.kind.is_real else ["nsw"] * wraps
    return Value(code, getattr(code.builder, name)(a.raw, b.raw, flags=flags), a.kind)


def where(mask: Value, chosen: Number, other: Number) -> Value:
    """Return `chosen` in the lanes of `mask`, and `other` in the rest."""
    a, b = alike(mask.code, chosen, other)
    kind = Kind(a.kind.dtype, max(a.kind.width, mask.kind.width))
    raw = mask.code.builder.select(mask.raw, a.to(kind).raw, b.to(kind).raw)
    return Value(mask.code, raw, kind)


def maximum(first: Value, second: Number) -> Value:
    """Return the larger; `first` if either is NaN."""
    return where(first < second, second, first)


def minimum(first: Value, second: Number) -> Value:
    """Return the smaller; `first` if either is NaN."""
    return where(first > second, second, first)


def joined(parts: Sequence[Value]) -> Value:
    """Return one vector of any number of scalars, or of 2, 4, 8, ... vectors of one kind."""
    first, half = parts[0], len(parts) // 2
    if not half:
        return first
    if first.kind.width > 1:
        return joined(parts[:half]).shuffled(
            range(first.kind.width * len(parts)), joined(parts[half:])
        )
    kind = Kind(first.kind.dtype, len(parts))
    raw = kind.llvm(ir.Undefined)
    for lane, part in enumerate(parts):
        raw = first.code.builder.insert_element(raw, part.raw, _INT32(lane))
    return Value(first.code, raw, kind)
