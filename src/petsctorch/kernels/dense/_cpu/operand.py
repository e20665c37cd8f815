"""Move a few blocks of a strided tensor to and from the lanes of vectors, in traced code."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from petsctorch.kernels.dense._cpu.tracing import INT32, Code, Index, Tile, Value

_BYTES = ir.IntType(8).as_pointer()

Place = tuple[Index, Index]
Keep = Callable[[int, int], bool]
# One entry or two neighbours, and the offset of the first.
_Group = tuple[Index, list[Place]]


class Form(NamedTuple):
    """What a kernel knows of an operand's blocks when it is compiled. Strides count entries."""

    rows: int
    columns: int | None  # None: known only when it runs, as are the strides.
    row_stride: int | None
    column_stride: int | None
    itemsize: int
    integer: bool


class Operand:
    """The blocks of one tensor that the lanes are working on. Integers appear as reals."""

    def __init__(
        self, code: Code, form: Form, starts: list[Value], columns: Index, strides: Place
    ) -> None:
        """`starts` has the address of each lane's block."""
        self._code = code
        self._form = form
        self._starts = [code.builder.inttoptr(start.raw, _BYTES) for start in starts]
        self._strides = strides
        self._scalar = INT32 if form.integer else code.real
        self.rows = form.rows
        self.columns: Any = columns

    def read(self, keep: Keep | None = None) -> Tile:
        """Return the blocks, or just the entries (i, j) that `keep` accepts."""
        tile = Tile(self._code, self.rows, self.columns)
        for offset, places in self._groups(keep):
            for place, value in self._load(offset, places).items():
                tile[place] = value
        return tile

    def write(self, tile: Tile) -> None:
        for offset, places in self._groups(None):
            self._store(offset, [tile[place] for place in places])

    def each_column(self) -> Iterable[Index]:
        return [0] if self.columns == 1 else self._code.loop(0, self.columns)

    def read_column(self, column: Index = 0) -> list[Value]:
        return [value for group in self._column(column) for value in self._load(*group).values()]

    def write_column(self, column: Index, values: list[Value]) -> None:
        waiting = iter(values)
        for offset, places in self._column(column):
            self._store(offset, [next(waiting) for _ in places])

    def _column(self, column: Index) -> Iterator[_Group]:
        down, across = self._strides
        return _paired(column * across, [(i * down, (i, column)) for i in range(self.rows)])

    def _groups(self, keep: Keep | None) -> Iterator[_Group]:
        """Go through the entries in the order of memory."""
        down, across = self._strides
        rows, columns = range(self.rows), range(self.columns)
        by_columns = self._form.row_stride == 1
        if keep or self._code.unrolled:
            places = [(i, j) for i in rows for j in columns if not keep or keep(i, j)]
            places.sort(key=lambda place: place[by_columns])
            yield from _paired(0, [(i * down + j * across, (i, j)) for i, j in places])
        elif by_columns:
            for column in self._code.span(0, self.columns):
                yield from self._column(column)
        else:
            for row in self._code.span(0, self.rows):
                yield from _paired(row * down, [(j * across, (row, j)) for j in columns])

    def _pointers(self, offset: Index, width: int) -> list[Any]:
        builder, step = self._code.builder, self._code.index(offset * self._form.itemsize).raw
        kind = ir.VectorType(self._scalar, 2) if width == 2 else self._scalar
        return [builder.bitcast(builder.gep(at, [step]), kind.as_pointer()) for at in self._starts]

    def _load(self, offset: Index, places: list[Place]) -> dict[Place, Value]:
        builder, pointers = self._code.builder, self._pointers(offset, len(places))
        loaded = [builder.load(pointer, align=self._form.itemsize) for pointer in pointers]
        if len(places) == 1:
            vectors = [self._code.pack(loaded)]
        else:
            vectors = self._interleave(self._join(loaded[::2]), self._join(loaded[1::2]))
        if self._form.integer:
            vectors = [builder.sitofp(vector, self._code.vector) for vector in vectors]
        return {at: Value(builder, vector) for at, vector in zip(places, vectors, strict=True)}

    def _store(self, offset: Index, values: list[Value]) -> None:
        builder, lanes = self._code.builder, self._code.lanes
        vectors = [value.raw for value in values]
        if self._form.integer:
            vectors = [builder.fptosi(real, ir.VectorType(INT32, lanes)) for real in vectors]
        if len(values) == 1:
            parts = [builder.extract_element(vectors[0], INT32(i)) for i in range(lanes)]
        else:
            mixed = self._interleave(*vectors)
            parts = [self._shuffle(m, m, [i, i + 1]) for i in range(0, lanes, 2) for m in mixed]
        for part, pointer in zip(parts, self._pointers(offset, len(values)), strict=True):
            builder.store(part, pointer, align=self._form.itemsize)

    def _shuffle(self, first: Any, second: Any, picks: list[int]) -> Any:
        return self._code.builder.shuffle_vector(
            first, second, ir.VectorType(INT32, len(picks))(picks)
        )

    def _join(self, vectors: list[Any]) -> Any:
        if len(vectors) == 1:
            return vectors[0]
        half = len(vectors) // 2
        first, second = self._join(vectors[:half]), self._join(vectors[half:])
        return self._shuffle(first, second, list(range(2 * first.type.count)))

    def _interleave(self, first: Any, second: Any) -> list[Any]:
        """Transpose each 2 by 2 square of a matrix with these two rows."""
        lanes = self._code.lanes
        picks = [i + side for i in range(0, lanes, 2) for side in (0, lanes)]
        return [self._shuffle(first, second, [i + odd for i in picks]) for odd in (0, 1)]


def _paired(base: Index, entries: list[tuple[Index, Place]]) -> Iterator[_Group]:
    """Group entries that are known to be neighbours in twos, which halves the loads and stores."""
    position = 0
    while position < len(entries):
        offset, *following = (offset for offset, _ in entries[position : position + 2])
        width = 2 if isinstance(offset, int) and following == [offset + 1] else 1
        yield base + offset, [place for _, place in entries[position : position + width]]
        position += width
