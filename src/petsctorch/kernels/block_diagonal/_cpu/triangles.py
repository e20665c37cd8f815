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
from petsctorch.kernels.small.cpu_runs import prefetch

_STRIP = 8


class Lookahead:
    """Fetches the tile after `a`, in order and in equal shares, while sweeps jump about in `a`."""

    def __init__(self, a: Tile, entries: Index, shares: Index) -> None:
        length = entries * a.kind.width
        self._next, self._fetched = a.pointer + length, a.pointer.code.variable(0)
        self._share = (length + shares - 1) // shares  # type: ignore[operator]

    def fetch_share(self) -> None:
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
        corner, rows = _Corner(self, top), bottom - top
        diagonal: Diagonal = "unit" if self._unit else "stored"
        substitute(x.pointer.code, corner, rows, tail(x, top), self._upper, diagonal, transposed)


class _Corner(Tile):
    """A Triangle's values from one diagonal entry on, to be read."""

    def __init__(self, triangle: Triangle, first: Index) -> None:
        super().__init__(triangle.a.pointer, triangle.a.kind)
        self._triangle, self._first = triangle, first

    def __getitem__(self, place: Index | tuple[Index, Index]) -> Value:
        assert isinstance(place, tuple)
        i, j = (self._first + index for index in place)
        return self._triangle.scaled(self._triangle.stored_row(i)[j])
