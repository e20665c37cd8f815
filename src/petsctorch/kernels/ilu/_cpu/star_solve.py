"""The sweeps on a star stencil. The family's `__init__.py` states the recurrence."""

from torch import Tensor

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.kernels.arguments import TYPE_NAMES
from petsctorch.kernels.ilu._cpu.star_grid import WEST, StarGrid
from petsctorch.kernels.small.cpu_columns import Columns, times


def solve(grid: tuple[int, ...], inverses: Tensor, x: Tensor, out: Tensor) -> None:
    kernel = _sweep_star(TYPE_NAMES[x.dtype], TYPE_NAMES[inverses.dtype], inverses.shape[1])
    kernel(*grid, inverses.data_ptr(), x.data_ptr(), out.data_ptr())


@traced
def _sweep_star(code: Code, dtype: str, stored: str, n: int) -> None:
    grid, inverses = StarGrid(code, dtype, n), Columns(code.pointer(stored), n, dtype)
    given, out = (Columns(code.pointer(dtype), n) for _ in range(2))
    # The point that was solved last stays in registers.
    rest, last = (Columns.scratch(code, n, dtype) for _ in range(2))
    for backward in (False, True):
        for place, inner in grid.points(backward, split=True):
            point = grid.number(place)
            if n > 2:
                inverses.block(point).prefetch(n, -1 if backward else 1)
            rest[0] = 0 if backward else given[point]
            for d, other in grid.neighbours(place, later=backward, inner=inner):
                known = last[0] if d == WEST + backward else out[grid.number(other)]
                rest[0] -= grid.coupling(d, place)[0] * known
            solved = times(inverses.block(point), rest, out[point] if backward else None)
            out[point] = last[0] = solved
