"""Solve with the triangular factors of a packed tile.

A strip of rows I at a time, with K the unknowns that are found before them and R those after,

    T⁻¹ x:   x[I] = T[I, I]⁻¹ (x[I] − T[I, K] x[K])
    T⁻ᵀ x:   x[I] = T[I, I]⁻ᵀ x[I],   x[R] −= T[I, R]ᵀ x[I].

Both read T by rows, as it is stored, so vectors can run along the rows of a large block.
"""

from collections.abc import Iterator

from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.values import Index, Number, Value, minimum
from petsctorch.kernels.small.cpu_factors import Diagonal, substitute
from petsctorch.kernels.small.cpu_products import add_multiple, dot, tail
from petsctorch.kernels.small.cpu_runs import prefetch, read_through

_STRIP = 8
# More entries than this would leave the cache again before the sweeps came to them.
_MOST_READ_THROUGH = 1 << 15


class Lookahead:
    """Brings tiles into the cache in order, since the two sweeps of a solve jump about in them.

    A tile is first read through, which the processor's own prefetcher follows. Sweeps
    that are loops also fetch the next tile, a share with each row. Unrolled, LLVM would bunch
    those prefetches, and they would gain nothing.
    """

    def __init__(self, a: Tile, entries: Index, n: Index) -> None:
        code, length = a.pointer.code, entries * a.kind.width
        with code.when(length <= _MOST_READ_THROUGH):
            read_through(a.pointer, length)
        self._next, self._fetched = a.pointer + length, code.variable(0)
        self._share = None if isinstance(n, int) else (length + 2 * n - 1) // (2 * n)

    def fetch_share(self) -> None:
        if self._share is not None:
            prefetch(self._next + self._fetched.value, self._share)
            self._fetched.value += self._share


class Triangle:
    """The lower or `upper` triangle of an n × n tile, whose rows may be `packed` end to end.

    Stored entries are multiples of `step`, unless that is None.
    """

    def __init__(
        self,
        a: Tile,
        n: Index,
        step: Number | None,
        *,
        upper: bool = False,
        unit: bool = False,
        packed: bool = False,
    ) -> None:
        self.a, self._n, self._step = a, n, step
        self._upper, self._unit, self._packed = upper, unit, packed

    def stored_row(self, i: Index) -> Tile:
        if not self._packed:
            return self.a.row(i)
        return tail(self.a.row(0), i * (i + 1) // 2)

    def scaled(self, stored: Value) -> Value:
        return stored if self._step is None else stored * self._step

    def solve(self, x: Tile, transposed: bool, ahead: Lookahead) -> None:
        """Overwrite x with T⁻¹ x or T⁻ᵀ x, and fetch n shares."""
        code = x.pointer.code
        for top, bottom in self._strips(backwards=self._upper != transposed):
            left, length = (bottom, self._n - bottom) if self._upper else (0, top)
            if transposed:
                self._substitute(x, top, bottom, transposed)
            for i in code.span(top, bottom):
                ahead.fetch_share()
                if isinstance(length, int) and not length:
                    continue
                row, others = tail(self.stored_row(i), left), tail(x, left)
                if transposed:
                    add_multiple(code, others, -self.scaled(x[i]), row, length)
                else:
                    x[i] -= self.scaled(dot(code, row, others, length))
            if not transposed:
                self._substitute(x, top, bottom, transposed)

    def _strips(self, backwards: bool) -> Iterator[tuple[Index, Index]]:
        n, code = self._n, self.a.pointer.code
        last = (n - 1) // _STRIP * _STRIP
        for top in code.span(last, -1, -_STRIP) if backwards else code.span(0, n, _STRIP):
            bottom = top + _STRIP
            yield top, minimum(bottom, n) if isinstance(bottom, Value) else min(bottom, n)

    def _substitute(self, x: Tile, top: Index, bottom: Index, transposed: bool) -> None:
        code, rows = x.pointer.code, bottom - top
        corner, unknowns = _Corner(self, top), tail(x, top)
        diagonal: Diagonal = "unit" if self._unit else "stored"
        # A whole strip can be unrolled at any size.
        for whole in [False] if isinstance(rows, int) else code.either(rows.equals(_STRIP)):
            size = _STRIP if whole else rows
            substitute(code, corner, size, unknowns, self._upper, diagonal, transposed)


class _Corner(Tile):
    """A Triangle's values from one diagonal entry on, to be read."""

    def __init__(self, triangle: Triangle, first: Index) -> None:
        super().__init__(triangle.a.pointer, triangle.a.kind)
        self._triangle, self._first = triangle, first

    def __getitem__(self, place: Index | tuple[Index, Index]) -> Value:
        assert isinstance(place, tuple)
        i, j = (self._first + index for index in place)
        return self._triangle.scaled(self._triangle.stored_row(i)[j])
