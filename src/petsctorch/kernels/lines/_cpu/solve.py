"""The sweeps of the block Thomas algorithm, with one line in each lane.

    forwards:   y[k] = W[k] (b[k] − L[k] y[k − 1])
    backwards:  x[k] = y[k] − W[k] U[k] x[k + 1]

The transpose has W[k]ᵀ, U[k − 1]ᵀ and L[k + 1]ᵀ in the places of W[k], L[k] and U[k]. A tile's
inverses are still in the cache for the backward sweep, so memory is crossed once.
"""

from collections.abc import Iterator

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.values import Index, Value, where
from petsctorch.kernels.lines._cpu.pack import Format, PackView
from petsctorch.kernels.small.cpu_products import dot
from petsctorch.kernels.small.cpu_runs import Runs, prefetch, read_through

# Points of a line can lie pages apart, where the processor's own prefetcher does not follow.
_POINTS_AHEAD = 3
# A larger tile would leave the cache again before its turn came.
_LARGEST_PREFETCHED_TILE = 1 << 18

# The entries of a product, one at a time, each with its row.
_Entries = Iterator[tuple[Index, Value]]


@traced
def solve_lines(code: Code, form: Format, transpose: bool, contiguous: bool) -> None:
    """`contiguous` promises that the rows of `b` and `out` have a stride of 1."""
    first, last = code.integers(2)
    pack = PackView(code, form)
    bs, outs, all_ends = (code.pointer(form.working) for _ in range(3))
    columns, b_stride, b_column, out_stride, out_column = code.integers(5)
    n, length, step = pack.n, pack.length, pack.step * pack.n
    factors = _Factors(code, pack, transpose)
    has_out, has_ends = outs.address.differs(0), all_ends.address.differs(0)
    y, x, right = code.tile(pack.kind, length, n), code.tile(pack.kind, n), code.tile(pack.kind, n)

    for tile in code.loop(first, last):
        top, rows = tile * length, [point * n for point in pack.first_points(tile)]
        fetcher = _Fetcher(code, pack, tile, last)
        for column in code.loop(0, columns):
            b = Runs(bs + column * b_column, rows, 1 if contiguous else b_stride)
            out = Runs(outs + column * out_column, rows, 1 if contiguous else out_stride)
            ends = Runs(all_ends + column, [line * 2 * n for line in pack.lines(tile)], columns)

            for k in code.loop(0, length):
                fetcher.fetch_factors(k)
                fetcher.fetch_vector(b, k, 1)
                (b + k * step).read(right, n)
                for end in _at_ends(code, has_ends & has_out, ends, k, length, n):
                    for i in code.span(0, n):
                        right[i] -= end[i]
                with code.when(k > 0):
                    lower = factors.behind(top + k)
                    fetcher.stream(lower)
                    for i, entry in factors.coupling_times(lower, x):
                        right[i] -= entry
                fetcher.stream(pack.inverse(top + k))
                for i, entry in factors.inverse_times(top + k, right):
                    x[i] = y[k, i] = entry

            for k in code.loop(length - 1, -1, -1):
                fetcher.fetch_factors(2 * length - 1 - k)
                with code.when(k < length - 1):
                    upper = factors.ahead(top + k)
                    fetcher.stream(upper, backwards=True)
                    for i, entry in factors.coupling_times(upper, x):
                        right[i] = entry
                    for i, entry in factors.inverse_times(top + k, right):
                        x[i] = y[k, i] - entry
                with code.when(has_out):
                    fetcher.fetch_vector(out, k, -1)
                    (out + k * step).write(x, n)
                for end in _at_ends(code, ~has_out, ends, k, length, n):
                    end.write(x, n)


def _at_ends(
    code: Code, wanted: Value, ends: Runs, k: Value, length: Value, n: Index
) -> Iterator[Runs]:
    """Loop over the ends of a periodic or cut line that point k is: none, one, or both."""
    is_first, is_last = k.equals(0), k.equals(length - 1)
    with code.when(wanted & (is_first | is_last), likely=False):
        for end in code.loop(where(is_first, 0, 1), where(is_last, 2, 1)):
            yield ends + end * n


class _Factors:
    """Products with the blocks at a place of the pack, or with those of the transpose."""

    def __init__(self, code: Code, pack: PackView, transpose: bool) -> None:
        self._code, self._pack, self._transpose = code, pack, transpose

    def inverse_times(self, place: Value, x: Tile) -> _Entries:
        pack = self._pack
        scale = pack.scale(place)[0] if pack.is_fixed_point else None
        for i, entry in self._block_times(pack.inverse(place), x):
            yield i, entry if scale is None else entry * scale

    def behind(self, place: Value) -> Tile:
        return self._pack.upper(place - 1) if self._transpose else self._pack.lower(place)

    def ahead(self, place: Value) -> Tile:
        return self._pack.lower(place + 1) if self._transpose else self._pack.upper(place)

    def coupling_times(self, coupling: Tile, x: Tile) -> _Entries:
        return (self._block_times if self._pack.full else self._diagonal_times)(coupling, x)

    def _diagonal_times(self, diagonal: Tile, x: Tile) -> _Entries:
        for i in self._code.span(0, self._pack.n):
            yield i, diagonal[i] * x[i]

    def _block_times(self, block: Tile, x: Tile) -> _Entries:
        code, n = self._code, self._pack.n
        for i in code.span(0, n):
            yield i, dot(code, (block.transposed() if self._transpose else block).row(i), x, n)


class _Fetcher:
    """Brings what the sweeps along one tile need into the cache.

    Software prefetches take the next tile meanwhile. Full couplings are too many for them, so
    those are read strictly upwards, then strictly downwards, which the processor itself follows.
    """

    def __init__(self, code: Code, pack: PackView, tile: Value, last: Value) -> None:
        self._code, self._pack = code, pack
        self._block = pack.n * pack.n * pack.kind.width
        fits = pack.length * self._block <= _LARGEST_PREFETCHED_TILE
        self._whole_tile = fits & (tile + 1 < last) & (not pack.full)
        self._tile = where(self._whole_tile, tile + 1, tile)
        self._rows = [point * pack.n for point in pack.first_points(self._tile)]

    def stream(self, block: Tile, backwards: bool = False) -> None:
        if self._pack.full:
            read_through(block.pointer, self._block, backwards)

    def fetch_factors(self, visit: Value) -> None:
        """Fetch half a point of the next tile at each of the two sweeps' 2 × length visits."""
        pack = self._pack
        halves = self._tile * pack.length * 2 + visit
        couplings = [(side, pack.coupling_step) for side in (pack.lowers, pack.uppers)]
        with self._code.when(self._whole_tile):
            for values, entries in [(pack.inverses, self._block), *couplings]:
                prefetch(values + halves * entries // 2, (entries + 1) // 2)
            if pack.is_fixed_point:
                pack.scale(halves // 2).pointer.prefetch(0)

    def fetch_vector(self, vector: Runs, k: Value, direction: int) -> None:
        """Fetch point k of the next tile, or else a later point of this one."""
        pack = self._pack
        soon = k + where(self._whole_tile, 0, direction * _POINTS_AHEAD)
        (Runs(vector.pointer, self._rows, vector.stride) + soon * pack.step * pack.n).prefetch()
