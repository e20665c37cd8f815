"""Move a few blocks of a strided tensor to and from the lanes of vectors.

Entries that are neighbours in memory move in groups: each lane loads a short vector, and a
transposition turns those into one vector for each entry.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.memory import Pointer, Tile
from petsctorch.codegen.cpu.values import Index, Kind, Value, joined

Place = tuple[Index, Index]

# Longer groups take fewer instructions, but the processor then prefetches worse.
_GROUP_BYTES = 16
# Larger blocks move in a loop, which compiles sooner.
_MOST_UNROLLED_ENTRIES = 64


class Form(NamedTuple):
    """What a kernel knows of an operand's blocks when it is compiled. Strides count entries."""

    rows: int
    columns: int | None  # None: known only when it runs, as are the strides.
    row_stride: int | None
    column_stride: int | None
    dtype: str


class Triangle(NamedTuple):
    upper: bool
    strict: bool = False

    def holds(self, i: Index, j: Index) -> Value | bool:
        return (j - i if self.upper else i - j) >= int(self.strict)


class _Group(NamedTuple):
    """Entries that follow each other in memory, from `offset` on."""

    offset: Index
    places: list[Place]


class Operand:
    """The blocks of one tensor that the lanes are working on. Integers appear as reals."""

    def __init__(
        self, code: Code, kind: Kind, starts: list[Pointer], shape: tuple[int, Index], steps: Place
    ) -> None:
        """`starts` has each lane's block."""
        self._code, self._starts, self._steps = code, starts, steps
        self.kind = kind
        self.rows, self._columns = shape

    @property
    def columns(self) -> int:
        assert isinstance(self._columns, int), "use each_column"
        return self._columns

    def read(self, triangle: Triangle | None = None) -> Tile:
        """Return the blocks. Outside `triangle` the tile may hold anything."""
        tile = self._code.tile(self.kind, self.rows, self.columns)
        for group in self._groups(triangle):
            for place, value in zip(group.places, self._load(group), strict=True):
                tile[place] = value
        return tile

    def write(self, tile: Tile) -> None:
        for group in self._groups(None):
            self._store(group, [tile[place] for place in group.places])

    def each_column(self) -> Iterable[Index]:
        return self._code.loop(0, self._columns) if isinstance(self._columns, Value) else [0]

    def read_column(self, column: Index = 0) -> Tile:
        vector = self._code.tile(self.kind, self.rows)
        for group in self._column(column):
            for (i, _), value in zip(group.places, self._load(group), strict=True):
                vector[i] = value
        return vector

    def write_column(self, vector: Tile, column: Index = 0) -> None:
        for group in self._column(column):
            self._store(group, [vector[i] for i, _ in group.places])

    def write_number(self, value: Value) -> None:
        self._store(_Group(0, [(0, 0)]), [value])

    def _column(self, j: Index) -> Iterator[_Group]:
        down, across = self._steps
        return self._grouped(j * across, [(i * down, (i, j)) for i in range(self.rows)])

    def _row(self, i: Index) -> Iterator[_Group]:
        down, across = self._steps
        return self._grouped(i * down, [(j * across, (i, j)) for j in range(self.columns)])

    def _groups(self, triangle: Triangle | None) -> Iterator[_Group]:
        """Go through the entries in the order of memory, and skip what misses the triangle."""
        down, across = self._steps
        by_columns = isinstance(down, int) and down == 1
        if self.rows * self.columns <= _MOST_UNROLLED_ENTRIES:
            places = [(i, j) for i in range(self.rows) for j in range(self.columns)]
            places = [place for place in places if not triangle or triangle.holds(*place)]
            places.sort(key=lambda place: place[by_columns])
            yield from self._grouped(0, [(i * down + j * across, (i, j)) for i, j in places])
            return
        for line in self._code.loop(0, self.columns if by_columns else self.rows):
            for group in self._column(line) if by_columns else self._row(line):
                first, last = group.places[0], group.places[-1]
                with self._code.when(
                    not triangle or triangle.holds(*first) | triangle.holds(*last)
                ):
                    yield group

    def _grouped(self, base: Index, entries: list[tuple[Index, Place]]) -> Iterator[_Group]:
        """Cut (offset, place) pairs into groups of 1, 2 or 4 that are known to be neighbours."""
        while entries:
            length = min(_GROUP_BYTES // self.kind.itemsize, self.kind.width)
            while length > 1 and not _are_neighbours([at for at, _ in entries[:length]], length):
                length //= 2
            yield _Group(base + entries[0][0], [place for _, place in entries[:length]])
            entries = entries[length:]

    def _load(self, group: _Group) -> list[Value]:
        length = len(group.places)
        parts = [start.load(group.offset, Kind(start.dtype, length)) for start in self._starts]
        vectors = _transposed([joined(parts[first::length]) for first in range(length)])
        return [vector.to(self.kind) for vector in vectors]

    def _store(self, group: _Group, values: list[Value]) -> None:
        length, dtype = len(values), self._starts[0].dtype
        vectors = _transposed([value.to(dtype) for value in values])
        for lane, start in enumerate(self._starts):
            first = lane - lane % length
            start.store(group.offset, vectors[lane % length].shuffled(range(first, first + length)))


def _are_neighbours(offsets: list[Index], count: int) -> bool:
    known = [offset for offset in offsets if isinstance(offset, int)]
    return len(known) == count and known == list(range(known[0], known[0] + count))


def _transposed(rows: list[Value]) -> list[Value]:
    """Transpose each square of the matrix with these 1, 2 or 4 rows.

    Each round exchanges one bit of the row number with that bit of the lane number.
    """
    width, bit = rows[0].kind.width, 1
    while bit < len(rows):
        low = [lane - bit + width if lane & bit else lane for lane in range(width)]
        high = [pick + bit for pick in low]
        rows = [
            rows[i & ~bit].shuffled(high if i & bit else low, rows[i | bit])
            for i in range(len(rows))
        ]
        bit *= 2
    return rows
