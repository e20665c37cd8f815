"""Row exchanges for `cpu_factors`, whose conventions hold here.

Lanes pivot differently, so rows change places by selection under a mask, never by address. A step
at which no lane exchanges rows costs about one branch. Row numbers count from 0.
"""

from collections.abc import Iterable

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.values import Index, Value, where


def exchange_for_largest(
    code: Code, a: Tile, n: Index, k: Index, pivots: Tile, weights: Tile | None = None
) -> None:
    """Exchange row k with the first row i ≥ k that has the largest |a[i, k] weights[i, k]|.

    `pivots[k]` receives i, and the rows of `weights` follow those of `a`.
    """

    def size(i: Index) -> Value:
        return abs(a[i, k] if weights is None else a[i, k] * weights[i, k])

    # The row is a real of the block's kind, so that its masks fit the block's lanes.
    largest, row = code.variable(0, a.kind), code.variable(k, a.kind)
    if weights is None:  # With them a size may be NaN, which must not win.
        largest.value = size(k)
    for i in code.span(k + (weights is None), n):
        candidate = size(i)
        larger = candidate > largest.value
        largest.value = where(larger, candidate, largest.value)
        row.value = where(larger, i, row.value)
    pivots[k] = row.value
    exchange_rows(code, a, n, k, row.value, n)
    if weights is not None:
        exchange_rows(code, weights, n, k, row.value, n)


def exchange_rows(code: Code, a: Tile, n: Index, k: Index, row: Value, columns: Index) -> None:
    """Exchange row k of an n by `columns` tile with each lane's `row`, which is k or later."""
    # A branch for each row repays its mispredictions only if the rows are long.
    rows_are_short = isinstance(columns, int) and (code.unrolled or columns == 1)
    # With few lanes and a row or two to choose from, even one branch costs more than it saves.
    few_rows = isinstance(n, int) and isinstance(k, int) and (n <= 3 or k == n - 2)
    with code.when((few_rows and rows_are_short and 1 < a.kind.width <= 4) or row.differs(k)):
        for i in code.span(k + 1, n):
            chosen = row.equals(i)
            with code.when(True if rows_are_short else chosen):
                for j in spelt_out(code, 0, columns):
                    own, other = a[k, j], a[i, j]
                    a[k, j], a[i, j] = where(chosen, other, own), where(chosen, own, other)


def permute(code: Code, x: Tile, n: Index, pivots: Tile, undo: bool = False) -> None:
    """Make the exchanges that `pivots` records in the vector x, or take them back.

    Applied to 0, 1, 2, ..., it tells for each row of P A which row of A that is.
    """
    for k in code.span(n - 2, -1, -1) if undo else code.span(0, n - 1):
        exchange_rows(code, x, n, k, pivots[k], 1)


def spelt_out(code: Code, start: Index, stop: Index) -> Iterable[Index]:
    """Count through a range, unrolled if its ends are known, whatever `code.unrolled` says."""
    if isinstance(start, int) and isinstance(stop, int):
        return range(start, stop)
    return code.loop(start, stop)
