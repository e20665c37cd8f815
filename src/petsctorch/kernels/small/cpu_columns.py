"""One small block at a time, in the CPU's language, with its columns as SIMD vectors.

This is for blocks that lie one after another in memory, or that depend on each other, so that
lanes cannot hold different blocks as in `cpu_factors`. Sizes are known when the kernel is written.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.memory import Pointer, Tile
from petsctorch.codegen.cpu.values import Index, Kind, Number, Value, joined, maximum, where
from petsctorch.kernels.small import cpu_pivot_order
from petsctorch.kernels.small.cpu_pivot_order import Diagonal, Workspace

# Up to this size a kernel should set `code.unrolled`, which keeps blocks in registers.
LARGEST_UNROLLED = 8

_LINE_BYTES, _PREFETCH_BYTES = 64, 2048
_LARGEST_AS_SCALARS = 3


@functools.cache
def pieces(n: int, dtype: str) -> list[tuple[int, Kind]]:
    """Cut n entries into vectors whose widths are powers of two; give each one's first entry.

    Unlike masked ones, such loads can take their values from a store that has not finished.
    """
    found, top, width = [], 0, Kind.native(dtype).width
    while top < n:
        while width > n - top:
            width //= 2
        found.append((top, Kind(dtype, width)))
        top += width
    return found


class Column:
    """A short vector as its `pieces`. Arithmetic is by entry, with another one or a scalar."""

    __slots__ = ("parts",)

    def __init__(self, parts: Iterable[Value]) -> None:
        self.parts = list(parts)

    @classmethod
    def of(cls, entries: Sequence[Value]) -> "Column":
        cuts = pieces(len(entries), entries[0].kind.dtype)
        return cls(joined(entries[top : top + kind.width]) for top, kind in cuts)

    def _with(self, operation: Callable[..., Value], other: "Column | Number") -> "Column":
        others = other.parts if isinstance(other, Column) else itertools.repeat(other)
        return Column(map(operation, self.parts, others))

    def __add__(self, other: "Column | Number") -> "Column":
        return self._with(operator.add, other)

    def __sub__(self, other: "Column | Number") -> "Column":
        return self._with(operator.sub, other)

    def __mul__(self, other: "Column | Number") -> "Column":
        return self._with(operator.mul, other)

    def __abs__(self) -> "Column":
        return Column(map(abs, self.parts))

    def with_entry(self, i: Index, number: Number) -> "Column":
        parts, top = [], 0
        for part in self.parts:
            entries = part.code.lane_numbers(part.kind.width) + top
            parts.append(where(entries.equals(i), number, part))
            top += part.kind.width
        return Column(parts)

    def sum(self) -> Value:
        return self._folded(operator.add)

    def max(self) -> Value:
        """Return the largest entry, which may pass over a NaN."""
        return self._folded(maximum)

    def _folded(self, combine: Callable[[Value, Value], Value]) -> Value:
        def halved_to(width: int, vector: Value) -> Value:
            while (lanes := vector.kind.width) > width:
                halves = range(lanes // 2), range(lanes // 2, lanes)
                vector = combine(*map(vector.shuffled, halves))
            return vector

        total = self.parts[0]
        for part in self.parts[1:]:
            total = combine(halved_to(part.kind.width, total), part)
        return halved_to(1, total)


def _sums(columns: Sequence[Column]) -> Value:
    """Return the sums of 1, 2, 4, ... columns as the lanes of one vector."""
    count, results = len(columns), []
    by_piece = zip(*(column.parts for column in columns), strict=True)
    for width, alike in itertools.groupby(by_piece, lambda parts: parts[0].kind.width):
        vectors = [functools.reduce(operator.add, parts) for parts in zip(*alike, strict=True)]
        run = max(count // width, 1)
        vectors = [joined(vectors[at : at + run]) for at in range(0, count, run)]
        # Each round adds neighbouring lanes, which belong to one column.
        while (lanes := vectors[0].kind.width) * len(vectors) > count:
            lanes *= min(len(vectors), 2)
            vectors = [
                a.shuffled(range(0, lanes, 2), b) + a.shuffled(range(1, lanes, 2), b)
                for a, b in itertools.zip_longest(vectors[::2], vectors[1::2])
            ]
        results.append(vectors[0])
    return functools.reduce(operator.add, reversed(results))


class Columns:
    """A view of columns of n entries, one after another: a block, or the points of a vector.

    `columns[j]` is a Column of `dtype`, whatever the pointer's own. Writing a number fills one.
    """

    __slots__ = ("code", "dtype", "n", "pointer")

    def __init__(self, pointer: Pointer, n: int, dtype: str | None = None) -> None:
        self.code, self.pointer, self.n = pointer.code, pointer, n
        self.dtype = dtype or pointer.dtype

    @classmethod
    def scratch(cls, code: Code, n: int, dtype: str, count: int = 1) -> "Columns":
        """Return columns in `code.scratch`; with Python integers as indices, in registers."""
        return cls(code.scratch(count * n, dtype), n)

    def __getitem__(self, j: Index) -> Column:
        start = self.pointer + j * self.n
        return Column(start.load(top, kind) for top, kind in pieces(self.n, self.dtype))

    def __setitem__(self, j: Index, column: Column | Number) -> None:
        parts = column.parts if isinstance(column, Column) else itertools.repeat(column)
        start = self.pointer + j * self.n
        for (top, kind), part in zip(pieces(self.n, self.dtype), parts, strict=False):
            start.store(top, self.code.value(part, kind))

    def entry(self, i: Index, j: Index = 0) -> Value:
        return self.pointer[j * self.n + i].to(self.dtype)

    def starting_at(self, j: Index) -> "Columns":
        return Columns(self.pointer + j * self.n, self.n, self.dtype)

    def block(self, k: Index) -> "Columns":
        """Return the k-th of the n by n blocks that start here."""
        return self.starting_at(k * self.n)

    @property
    def tile(self) -> Tile:
        """The same memory as scalars, [row, column]."""
        return Tile(self.pointer, Kind(self.dtype), steps=(1, self.n))

    def prefetch(self, count: int, way: int = 1) -> None:
        """Start to fetch as much as `count` columns, some way ahead, or behind if `way` is -1."""
        size = Kind(self.pointer.dtype).itemsize
        for at in self.code.span(0, count * self.n, _LINE_BYTES // size):
            self.pointer.prefetch(at + way * _PREFETCH_BYTES // size)


def times(block: Columns, x: Columns, plus: Column | None = None) -> Column:
    """Return the block times x's first column, `plus` a column that need not wait for x."""
    code, n = block.code, block.n
    # Two sums, so that each waits for half as many additions.
    ways = 2 if n > 3 else 1
    sums = Columns.scratch(code, n, block.dtype, ways)
    for way in range(ways):
        product = block[way] * x.entry(way)
        sums[way] = product if way or plus is None else plus + product
    for j in code.span(ways, n - n % ways, ways):
        for way in range(ways):
            sums[way] += block[j + way] * x.entry(j + way)
    if n % ways:
        sums[0] += block[n - 1] * x.entry(n - 1)
    return sums[0] + sums[1] if ways > 1 else sums[0]


def transpose_times(block: Columns, x: Column) -> Column:
    """Return the block's transpose times x."""
    code, n = block.code, block.n
    # Long columns are read one by one: the processor prefetches only memory that is read in order.
    if n <= LARGEST_UNROLLED:
        return Column(
            _sums([block[top + lane] * x for lane in range(kind.width)])
            for top, kind in pieces(n, block.dtype)
        )
    result = Columns.scratch(code, n, block.dtype)
    for j in code.loop(0, n):
        result.pointer[j] = (block[j] * x).sum()
    return result[0]


def row_sums(block: Columns) -> Column:
    """Return the sum of the magnitudes in each row."""
    sums = Columns.scratch(block.code, block.n, block.dtype)
    sums[0] = abs(block[0])
    for j in block.code.span(1, block.n):
        sums[0] += abs(block[j])
    return sums[0]


def invert(block: Columns, out: Columns, work: Workspace) -> None:
    """Overwrite `block` and `out` with the block's inverse, which is not finite if there is none.

    It is Gauss-Jordan elimination on whole columns: with p = a[k, k], step k is, for j ≠ k,

        a[k, k] = 1,   a[:, k] /= p,   m = a[k, j],   a[k, j] = 0,   a[:, j] -= m a[:, k].

    On a single block `cpu_pivot_order.invert` is scalar code. That is the faster on blocks too
    small to fill a vector, and falls further behind as they grow.
    """
    code, n, a = block.code, block.n, block.tile
    if n <= _LARGEST_AS_SCALARS:
        cpu_pivot_order.invert(code, a, n, work)
        copy(block, out)
        return
    copy(block, out)
    diagonal = Diagonal(code, a, n, out.tile)
    for k in code.span(0, n):
        diagonal.before_step(k)
        scaled = block[k].with_entry(k, 1) * (1 / a[k, k])
        for others in ((k + 1, n), (0, k)):
            for j in code.span(*others):
                block[j] = block[j].with_entry(k, 0) - scaled * a[k, j]
        block[k] = scaled
    with code.when(~diagonal.is_safe, likely=False):
        again = Columns(work.result.pointer, n)
        copy(block, again)
        cpu_pivot_order.invert_again(code, n, work._replace(given=out.tile, result=again.tile))
        copy(again, block)
    copy(block, out)


def copy(block: Columns, out: Columns) -> None:
    for j in block.code.span(0, block.n):
        out[j] = block[j]
