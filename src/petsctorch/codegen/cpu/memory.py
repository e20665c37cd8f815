"""Memory in a kernel. Nothing checks bounds, and any two pointers may overlap."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from llvmlite import ir

from petsctorch.codegen.cpu.values import INDEX, Index, Kind, Number, Value, joined

if TYPE_CHECKING:
    from petsctorch.codegen.cpu.code import Code

_INT32, _VOID = ir.IntType(32), ir.VoidType()


class Pointer:
    """The place of an array's first entry. `pointer + i` is the place of entry i.

    `pointer[i]` is one entry, with integers widened to int64. If `i` is a vector, each lane reads
    or writes its own entry, by scalar moves, which beat a gather on most processors. Whatever is
    written is converted to `dtype`.
    """

    __slots__ = ("code", "dtype", "raw")

    def __init__(self, code: "Code", raw: Any, dtype: str) -> None:
        self.code, self.raw, self.dtype = code, raw, dtype

    @classmethod
    def at(cls, address: Value, dtype: str) -> "Pointer":
        raw = address.code.builder.inttoptr(address.raw, Kind(dtype).llvm.as_pointer())
        return cls(address.code, raw, dtype)

    @property
    def address(self) -> Value:
        return Value(self.code, self.code.builder.ptrtoint(self.raw, INDEX.llvm), INDEX)

    def __add__(self, index: Index) -> "Pointer":
        if isinstance(index, int) and not index:
            return self
        raw = self.code.builder.gep(self.raw, [self.code.value(index, INDEX).raw])
        return Pointer(self.code, raw, self.dtype)

    def __sub__(self, index: Index) -> "Pointer":
        return self + -index

    def where(self, condition: Value, other: "Pointer") -> "Pointer":
        """Return this pointer if the scalar `condition` holds, and `other` if not."""
        raw = self.code.builder.select(condition.raw, self.raw, other.raw)
        return Pointer(self.code, raw, self.dtype)

    def __getitem__(self, index: Index) -> Value:
        if isinstance(index, Value) and index.kind.width > 1:
            return joined([self[lane] for lane in index.lanes()])
        stored = Kind(self.dtype)
        return self.load(index, stored if stored.is_real else INDEX)

    def __setitem__(self, index: Index, number: Number) -> None:
        width = index.kind.width if isinstance(index, Value) else 1
        value = self.code.value(number, Kind(self.dtype, width))
        places: Sequence[Index] = index.lanes() if isinstance(index, Value) else [index]
        for place, lane in zip(places, value.lanes(), strict=True):
            self.store(place, lane)

    def load(self, index: Index, kind: Kind, mask: Value | None = None) -> Value:
        """Return the entries from `index` on, as `kind`. Lanes outside `mask` are 0, and unread."""
        stored = kind.of(self.dtype)
        place, size = self._place(index, stored), stored.itemsize
        if mask is None:
            raw = self.code.builder.load(place, align=size)
        else:
            operands = place, _INT32(size), mask.raw, stored.llvm(None)
            raw = self.code.external(f"llvm.masked.load.{stored.suffix}.p0", stored.llvm, *operands)
        return Value(self.code, raw, stored).to(kind)

    def store(self, index: Index, value: Value, mask: Value | None = None) -> None:
        """Write the lanes of `value`, or those in `mask`, to the entries from `index` on."""
        value = value.to(self.dtype)
        place, size = self._place(index, value.kind), value.kind.itemsize
        if mask is None:
            self.code.builder.store(value.raw, place, align=size)
        else:
            operands = value.raw, place, _INT32(size), mask.raw
            self.code.external(f"llvm.masked.store.{value.kind.suffix}.p0", _VOID, *operands)

    def prefetch(self, index: Index, *, soon: bool = True) -> None:
        """Start to fetch the cache line of an entry, which may lie outside any array.

        Unless it is needed `soon` it stops at the second level, which can await far more lines.
        """
        operands = self._place(index, Kind("uint8")), _INT32(0), _INT32(2 + soon), _INT32(1)
        self.code.external("llvm.prefetch.p0", _VOID, *operands)

    def _place(self, index: Index, kind: Kind) -> Any:
        return self.code.builder.bitcast((self + index).raw, kind.llvm.as_pointer())


class Tile:
    """A matrix of Values of one kind, `tile[i, j]`, or a vector of them, `tile[i]`.

    It is a view of memory, by default dense and by rows; `steps` are the entries between rows
    and between columns. A small tile from `Code.tile` lives in registers if its indices are
    all Python integers.
    """

    __slots__ = ("kind", "pointer", "steps")

    def __init__(
        self,
        pointer: Pointer,
        kind: Kind,
        columns: Index = 1,
        *,
        steps: tuple[Index, Index] | None = None,
    ) -> None:
        self.pointer, self.kind = pointer, kind
        self.steps = steps or (columns * kind.width, kind.width)

    def offset(self, place: Index | tuple[Index, Index]) -> Index:
        if isinstance(place, tuple):
            return place[0] * self.steps[0] + place[1] * self.steps[1]
        return place * self.steps[0]

    def __getitem__(self, place: Index | tuple[Index, Index]) -> Value:
        return self.pointer.load(self.offset(place), self.kind)

    def __setitem__(self, place: Index | tuple[Index, Index], number: Number) -> None:
        self.pointer.store(self.offset(place), self.pointer.code.value(number, self.kind))

    def transposed(self) -> "Tile":
        return Tile(self.pointer, self.kind, steps=(self.steps[1], self.steps[0]))

    def row(self, i: Index) -> "Tile":
        """Return a row as a vector, sharing memory."""
        return Tile(self.pointer + self.offset(i), self.kind, steps=(self.steps[1], 0))


class Variable:
    """A Value that can change inside a loop or a branch. It keeps its first kind."""

    __slots__ = ("_kind", "_place")

    def __init__(self, first: Value) -> None:
        self._kind, self._place = first.kind, first.code.slot(first.kind)
        self.value = first

    @property
    def value(self) -> Value:
        code = self._place.code
        return Value(code, code.builder.load(self._place.raw), self._kind)

    @value.setter
    def value(self, number: Number) -> None:
        code = self._place.code
        code.builder.store(code.value(number, self._kind).raw, self._place.raw)
