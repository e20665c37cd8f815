"""Move a few blocks of a strided tensor to and from the lanes of vectors, in traced code."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from petsctorch.kernels._cpu.tracing import INT32, Code, Index, Tile, Value

_LINE_BYTES = 64
_BYTES = ir.IntType(8).as_pointer()

Place = tuple[Index, Index]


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
        self,
        code: Code,
        form: Form,
        starts: list[Value],
        *,
        ahead: Value,
        columns: Index,
        strides: tuple[Index, Index],
    ) -> None:
        """`starts` has each lane's address, and the blocks to prefetch lie `ahead` bytes on."""
        self._code = code
        self._form = form
        self._starts = [code.builder.inttoptr(start.raw, _BYTES) for start in starts]
        self._ahead = ahead
        self._strides = strides
        self._scalar = INT32 if form.integer else code.real
        self.rows = form.rows
        self.columns: Any = columns

    def read(self, keep: Callable[[int, int], bool] | None = None) -> Tile:
        """Return the blocks, or just the entries (i, j) that `keep` accepts."""
        tile = Tile(self._code, self.rows, self.columns)
        for base, places in self._runs(keep):
            for place, value in self._load(base, places):
                tile[place] = value
        return tile

    def write(self, tile: Tile) -> None:
        for base, places in self._runs(None):
            self._store(base, places, tile.__getitem__)

    def read_column(self, column: Index = 0) -> list[Value]:
        return [value for _, value in self._load(column * self._strides[1], self._column())]

    def write_column(self, column: Index, values: list[Value]) -> None:
        self._store(column * self._strides[1], self._column(), lambda place: values[place[0]])

    def _column(self) -> list[tuple[Index, Place]]:
        return [(i * self._strides[0], (i, 0)) for i in range(self.rows)]

    def _runs(
        self, keep: Callable[[int, int], bool] | None
    ) -> Iterator[tuple[Index, list[tuple[Index, Place]]]]:
        """Yield an offset, and entries with their offsets from it, in the order of memory."""
        down, across = self._strides
        rows, columns = range(self.rows), range(self.columns)
        by_columns = self._form.row_stride == 1
        if keep or self._code.unrolled:
            places = [(i, j) for i in rows for j in columns if not keep or keep(i, j)]
            places.sort(key=lambda place: place[by_columns])
            yield 0, [(i * down + j * across, (i, j)) for i, j in places]
        elif by_columns:
            for column in self._code.loop(0, self.columns):
                yield column * across, [(i * down, (i, column)) for i in rows]
        else:
            for row in self._code.loop(0, self.rows):
                yield row * down, [(j * across, (row, j)) for j in columns]

    def _groups(
        self, base: Index, places: list[tuple[Index, Place]]
    ) -> Iterator[tuple[list[Any], list[Place]]]:
        """Yield each lane's pointer to one entry or two neighbours, and prefetch along the way."""
        position, fetched = 0, None
        while position < len(places):
            offset = places[position][0]
            following = places[position + 1][0] if position + 1 < len(places) else None
            width = 2 if isinstance(offset, int) and following == offset + 1 else 1
            distance = (base + offset) * self._form.itemsize
            if isinstance(offset, int) and offset * self._form.itemsize // _LINE_BYTES != fetched:
                fetched = offset * self._form.itemsize // _LINE_BYTES
                self._prefetch(distance + self._ahead)
            kind = ir.VectorType(self._scalar, 2) if width == 2 else self._scalar
            group = [place for _, place in places[position : position + width]]
            yield self._pointers(distance, kind), group
            position += width

    def _pointers(self, distance: Index, kind: Any) -> list[Any]:
        builder, step = self._code.builder, self._code.index(distance).raw
        return [builder.bitcast(builder.gep(at, [step]), kind.as_pointer()) for at in self._starts]

    def _prefetch(self, distance: Index) -> None:
        # The lanes make several short streams, which the processor's prefetcher loses track of.
        builder = self._code.builder
        signature = ir.FunctionType(ir.VoidType(), [_BYTES, INT32, INT32, INT32])
        prefetch = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        block_bytes = self.rows * (self._form.columns or 1) * self._form.itemsize
        for pointer in self._pointers(distance, ir.IntType(8))[:: -(-_LINE_BYTES // block_bytes)]:
            builder.call(prefetch, [pointer, INT32(0), INT32(3), INT32(1)])

    def _load(self, base: Index, places: list[tuple[Index, Place]]) -> Iterator[tuple[Any, Value]]:
        builder = self._code.builder
        for pointers, group in self._groups(base, places):
            loaded = [builder.load(pointer, align=self._form.itemsize) for pointer in pointers]
            if len(group) == 1:
                vectors = [self._code.pack(loaded)]
            else:
                vectors = self._interleave(self._join(loaded[::2]), self._join(loaded[1::2]))
            for place, vector in zip(group, vectors, strict=True):
                real = builder.sitofp(vector, self._code.vector) if self._form.integer else vector
                yield place, Value(builder, real)

    def _store(
        self, base: Index, places: list[tuple[Index, Place]], value_at: Callable[[Any], Value]
    ) -> None:
        builder, lanes = self._code.builder, self._code.lanes
        for pointers, group in self._groups(base, places):
            vectors = [value_at(place).raw for place in group]
            if self._form.integer:
                vectors = [builder.fptosi(real, ir.VectorType(INT32, lanes)) for real in vectors]
            if len(group) == 1:
                parts = [builder.extract_element(vectors[0], INT32(i)) for i in range(lanes)]
            else:
                mixed = self._interleave(*vectors)
                parts = [
                    self._shuffle(mixed[i % 2], mixed[i % 2], [i - i % 2, i - i % 2 + 1])
                    for i in range(lanes)
                ]
            for part, pointer in zip(parts, pointers, strict=True):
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
