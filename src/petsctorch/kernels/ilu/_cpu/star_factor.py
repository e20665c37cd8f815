"""The elimination on a star stencil, where the recurrence of the family's `__init__.py` becomes

    D[i] = A[i, i] - Σ L[i, k] D[k]⁻¹ (U[k, i] + ω (S[k] - U[k, i])),

over i's earlier neighbours k. S[k] is the sum of the couplings of k to its later neighbours.
"""

import math

from torch import Tensor

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.values import Kind, Value, maximum, minimum
from petsctorch.kernels.arguments import TYPE_NAMES, address
from petsctorch.kernels.errors import SingularBlockError
from petsctorch.kernels.ilu._cpu.rounding import RoundingTest
from petsctorch.kernels.ilu._cpu.star_grid import WEST, Place, StarGrid, offset
from petsctorch.kernels.ilu._protocol import Beyond, Method
from petsctorch.kernels.pages import allocate
from petsctorch.kernels.small.cpu_columns import Column, Columns, copy, invert, row_sums
from petsctorch.kernels.small.cpu_pivot_order import Workspace
from petsctorch.kernels.small.cpu_pivots import limits_of

_DONE, _NEEDS_CARE = -1, -2


def factor(
    grid: tuple[int, ...], centre: Tensor, inverses: Tensor, sums: Tensor | None, method: Method
) -> tuple[Tensor, Tensor]:
    """Fill `inverses`; return their least and greatest size, and the greatest condition number.

    `centre` is (z, y, x, n, n), and modified ILU needs (points, n) `sums` to work in.
    """
    points, n, _ = inverses.shape
    extremes = inverses.new_empty(3)
    # Well-conditioned pivots are spared the test of `kernels/pivots.py`.
    for careful in (False, True):
        roundings = allocate((points * careful, n), centre.dtype, centre.device)
        constants = method.eliminates, method.modified > 0, careful
        result = _factor_star(TYPE_NAMES[centre.dtype], n, *constants)(
            *(*grid, centre.data_ptr(), *centre.stride()[:3], method.modified),
            *map(address, (inverses, sums, roundings, extremes)),
        )
        if result != _NEEDS_CARE:
            break
    if result != _DONE:
        raise SingularBlockError([result])
    return extremes[:2], extremes[2]


@traced
def _factor_star(
    code: Code, dtype: str, n: int, eliminates: bool, is_modified: bool, careful: bool
) -> int:
    """Return the first point that failed, or `_DONE`, or `_NEEDS_CARE`."""
    grid, centres, steps = StarGrid(code, dtype, n), code.pointer(dtype), code.integers(3)
    omega, real = code.real().to(dtype), Kind(dtype)
    inverses, sums = (Columns(code.pointer(dtype), n) for _ in range(2))
    roundings, extremes = code.pointer(dtype), code.pointer(dtype)
    test = RoundingTest(code, roundings, n) if careful else None
    # The last point's inverse stays in registers.
    pivot, last = (Columns.scratch(code, n, dtype, n) for _ in range(2))
    work = Workspace.of(code, pivot.tile.kind, n)
    least, greatest, worst = (code.variable(first, real) for first in (math.inf, 0, 0))

    def eliminate(place: Place) -> None:
        for d, other in grid.neighbours(place, later=False):
            k, lower = grid.number(other), grid.coupling(d, place)
            inverse = last if d == WEST else inverses.block(k)
            for j in range(n):
                upper = grid.coupling(d ^ 1, other).entry(j)
                if is_modified:
                    upper += omega * (sums.entry(j, k) - upper)
                pivot[j] -= inverse[j] * (lower[0] * upper)
                if test:
                    test.note(j, inverse.entry(j, j) * lower.entry(j) * upper, k)

    for place, _ in grid.points():
        point, centre = grid.number(place), Tile(offset(centres, steps, place), real, n)
        for j in range(n):
            pivot[j] = Column.of([centre[i, j] for i in range(n)])
        given = _size(pivot)
        if test:
            test.begin(pivot)
        if is_modified:
            sums[point] = _later_couplings(code, grid, place, dtype, n)
            _add_other_ranks(code, grid, place, omega, pivot)
        if eliminates:
            eliminate(place)
        if test:
            test.end(pivot)
        norm = _size(pivot)
        invert(pivot, inverses.block(point), work)
        copy(pivot, last)
        peak = _size(pivot)
        code.return_if(~(peak * norm).is_finite(), point)
        if test:
            code.return_if(~test.passes(inverses.block(point), point), point)
        else:
            # What elimination took is at most the block and the pivot together.
            cancelled = peak * (norm + 2 * given)
            code.return_if(cancelled >= limits_of(real).cancellation, _NEEDS_CARE)
        least.value = minimum(least.value, peak)
        greatest.value = maximum(greatest.value, peak)
        worst.value = maximum(worst.value, peak * norm)
    extremes[0], extremes[1], extremes[2] = least.value, greatest.value, worst.value
    return _DONE


def _size(block: Columns) -> Value:
    """Return the sum of the entries' magnitudes."""
    return row_sums(block).sum()


def _later_couplings(code: Code, grid: StarGrid, place: Place, dtype: str, n: int) -> Column:
    total = Columns.scratch(code, n, dtype)
    total[0] = 0
    for d, _ in grid.neighbours(place, later=True):
        total[0] += grid.coupling(d, place)[0]
    return total[0]


def _add_other_ranks(
    code: Code, grid: StarGrid, place: Place, omega: Value, pivot: Columns
) -> None:
    for d in range(6):
        with code.when(grid.meets(Beyond.OTHER_RANK, d, place), likely=False):
            for i in range(pivot.n):
                pivot.tile[i, i] += omega * grid.coupling(d, place).entry(i)
