"""The factors of a star stencil with diagonal couplings, on the CPU, with no indices.

Elimination changes only the diagonal blocks, so the factors are their inverses, and the stencil's
couplings in the compact form in which they came.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from petsctorch.kernels.coefficients import DIAGONAL_KIND, FULL_KIND, over_grid, promoted
from petsctorch.kernels.ilu._narrowing import must_stay_wide, rounding_is_harmless
from petsctorch.kernels.ilu._protocol import ILU, Beyond, Method
from petsctorch.kernels.narrow import storage_dtypes
from petsctorch.kernels.pages import allocate

Coefficients = Mapping[tuple[int, ...], Tensor]

# The (x, y, z) offsets of the six directions: down and up along z, then y, then x.
_DIRECTIONS = ((0, 0, -1), (0, 0, 1), (0, -1, 0), (0, 1, 0), (-1, 0, 0), (1, 0, 0))
# The kernels keep a block in registers.
_LARGEST_BLOCK = 8


def is_star(
    coefficients: Coefficients, shape: Sequence[int], ends: Sequence[Beyond], n: int, like: Tensor
) -> bool:
    """Say whether this storage holds a stencil. `ends` is what lies beyond in each direction."""
    couplings = {offset: c for offset, c in coefficients.items() if any(offset)}
    return (
        n <= _LARGEST_BLOCK
        and math.prod(shape) > 0
        and ILU.backend(like, n) == "cpu"
        and all(c.is_cpu for c in coefficients.values())
        and all(
            sum(map(abs, at)) == 1 and c.ndim < len(at) + FULL_KIND for at, c in couplings.items()
        )
        # Three points or fewer round a periodic axis are all coupled to each other.
        and all(shape[d // 2] > 3 or end != Beyond.OWN_OTHER_END for d, end in enumerate(ends))
        and all(c.sum().isfinite() for c in couplings.values())
    )


class _Plan(NamedTuple):
    couplings: list[Tensor]  # (z, y, x, n) for each direction, with 1 where they are constant
    grid: tuple[int, ...]  # the arguments of `star_grid.StarGrid`
    inverses: Tensor  # (points, n, n), by columns


class StarFactors:
    """The factors on a (z, y, x) `shape`. `BlockFactors` documents the members."""

    kind = DIAGONAL_KIND
    steps = 0

    def __init__(
        self, size: int, shape: tuple[int, ...], ends: Sequence[Beyond], method: Method
    ) -> None:
        # A GPU's kernels do not need LLVM.
        from petsctorch.kernels.ilu._cpu import star_factor, star_solve

        self._factor, self._solve = star_factor.factor, star_solve.solve
        self._size, self._shape, self._ends, self._method = size, shape, ends, method
        self._plans: list[_Plan] = []  # That of the transpose is made when it is first needed.
        self._sums: Tensor | None = None

    def update(self, coefficients: Coefficients) -> None:
        n, points = self._size, math.prod(self._shape)
        given = {(*at, 0, 0)[:3]: c[(None,) * (3 - len(at))] for at, c in coefficients.items()}
        centre = promoted(given[0, 0, 0], 3, FULL_KIND, n).contiguous()
        couplings = [
            promoted(given.get(offset, centre.new_zeros(1, 1, 1)), 3, DIAGONAL_KIND, n)
            for offset in _DIRECTIONS
        ]
        spare = [plan.inverses for plan in self._plans[:1] if plan.inverses.dtype == centre.dtype]
        self._plans = []
        inverses = spare[0] if spare else allocate((points, n, n), centre.dtype, centre.device)
        plan = self._plan(couplings, inverses)
        if self._method.modified and self._sums is None:
            self._sums = allocate((points, n), centre.dtype, centre.device)
        centre = over_grid(centre, self._shape)
        peaks, condition = self._factor(plan.grid, centre, inverses, self._sums, self._method)
        self._plans = [self._narrowed(plan, peaks, condition)]

    def _plan(self, couplings: list[Tensor], inverses: Tensor) -> _Plan:
        """Copy the couplings, so that a lagged preconditioner does not change with its matrix."""
        copies = [allocate(c.shape, c.dtype, c.device).copy_(c) for c in couplings]
        grid = list(self._shape)
        for copy, end in zip(copies, self._ends, strict=True):
            grid += copy.data_ptr(), *over_grid(copy, self._shape).stride()[:3], int(end)
        return _Plan(copies, tuple(grid), inverses)

    def _narrowed(self, plan: _Plan, peaks: Tensor, condition: Tensor) -> _Plan:
        wide, precision = plan.inverses, self._method.precision
        if must_stay_wide(precision, wide.dtype, peaks, condition).any():
            return plan
        narrow_dtype = storage_dtypes("single", wide.dtype)[0]
        narrow = plan._replace(inverses=allocate(wide.shape, narrow_dtype, wide.device).copy_(wide))
        return narrow if rounding_is_harmless(precision, self._sweep, narrow, plan, wide) else plan

    def solve(self, x: Tensor, out: Tensor, transpose: bool) -> None:
        if transpose and len(self._plans) == 1:
            couplings, _, inverses = self._plans[0]
            # A point's coupling in the transpose is its neighbour's coupling to it.
            couplings = [couplings[d ^ 1].roll(1 - 2 * (d & 1), d // 2) for d in range(6)]
            self._plans.append(self._plan(couplings, inverses.mT.contiguous()))
        self._sweep(self._plans[transpose], x, out)

    def _sweep(self, plan: _Plan, x: Tensor, out: Tensor, transpose: bool = False) -> None:
        self._solve(plan.grid, plan.inverses, x, out)

    def rows_by_storage(self) -> Counter[torch.dtype]:
        return Counter({plan.inverses.dtype: len(plan.inverses) for plan in self._plans[:1]})

    @property
    def nbytes(self) -> int:
        parts = [part for plan in self._plans for part in (plan.inverses, *plan.couplings)]
        return sum(part.nbytes for part in (*parts, self._sums) if part is not None)
