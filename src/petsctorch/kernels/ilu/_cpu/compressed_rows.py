"""`BlockRows` as the kernels see them."""

from collections.abc import Iterator

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.memory import Pointer
from petsctorch.codegen.cpu.values import Index, Value
from petsctorch.kernels.coefficients import DIAGONAL_KIND, FULL_KIND
from petsctorch.kernels.small.cpu_columns import (
    LARGEST_UNROLLED,
    Column,
    Columns,
    times,
    transpose_times,
)


class Couplings:
    """Off-diagonal blocks of one kind, by slot, with which arithmetic is in `dtype`."""

    def __init__(self, pointer: Pointer, n: int, kind: int, dtype: str) -> None:
        self._pointer, self._n, self._dtype = pointer, n, dtype
        self.kind, self.entries = kind, n**kind

    def __getitem__(self, slot: Index) -> Columns:
        """Return the n columns of a full block, the one of a diagonal, or a number as `entry`."""
        return Columns(self._pointer + slot * self.entries, self._n, self._dtype)

    def times(self, slot: Index, x: Columns, transposed: bool = False) -> Column:
        """Return a coupling, or its transpose, times x's first column."""
        if self.kind != FULL_KIND:
            return x[0] * (self[slot][0] if self.kind == DIAGONAL_KIND else self[slot].entry(0))
        return transpose_times(self[slot], x[0]) if transposed else times(self[slot], x)


class Rows:
    """Takes the number of rows, the pattern, the couplings, the diagonal and a slot a row."""

    def __init__(self, code: Code, dtype: str, index: str, n: int, kind: int) -> None:
        code.unrolled = n <= LARGEST_UNROLLED
        self._code, self.count = code, code.integer()
        self.below, self.columns = code.pointer(index), code.pointer(index)
        self.above = self.below + (self.count + 1)
        self.couplings = Couplings(code.pointer(dtype), n, kind, dtype)
        self.diagonal = Columns(code.pointer(dtype), n)
        # Where the row at hand keeps its coupling to each column.
        self.slot_of = code.pointer(index)

    def slots(self, row: Value) -> Iterator[Value]:
        """Loop over a row's couplings, below the diagonal and then above it."""
        for starts in (self.below, self.above):
            yield from self._code.loop(starts[row], starts[row + 1])
