"""The factors of `_sparse_factors.py` for a star stencil with diagonal couplings, on the CPU.

Elimination changes only the diagonal blocks, so the factors are their inverses, and the stencil's
couplings in the compact form in which they came.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from petsctorch.kernels.arguments import TYPE_NAMES
from petsctorch.kernels.coefficients import (
    DIAGONAL_KIND,
    FULL_KIND,
    compile_time_size,
    over_grid,
    promoted,
)
from petsctorch.kernels.errors import SingularBlockError
from petsctorch.kernels.ilu._cpu.star_pivots import first_singular_point
from petsctorch.kernels.ilu._cpu.star_sweeps import (
    BEYOND,
    CENTRE,
    NOTHING,
    WRAP,
    star_factor,
    star_sweep,
)
from petsctorch.kernels.ilu._protocol import SWEEPS
from petsctorch.kernels.ilu._sparse_factors import must_stay_wide, rounding_is_harmless
from petsctorch.kernels.narrow import storage_dtypes
from petsctorch.kernels.pages import allocate
from petsctorch.kernels.pivots import limits_for

Coefficients = Mapping[tuple[int, ...], Tensor]

# In the kernels' order: (x, y, z) offsets.
_DIRECTIONS = ((0, 0, -1), (0, 0, 1), (0, -1, 0), (0, 1, 0), (-1, 0, 0), (1, 0, 0))


class _Plan(NamedTuple):
    table: np.ndarray
    couplings: Tensor  # flat: those of all directions
    directions: list[Tensor]  # views of `couplings`
    inverses: Tensor  # (points, n, n), by columns


class StarFactors:
    """Factors on this rank's `shape`, (z, y, x) with 1 to 3 axes.

    `beyond` says for each of those axes what lies past its two ends; see `_cpu/star_sweeps.py`.
    """

    kind = DIAGONAL_KIND
    steps = None

    def __init__(
        self,
        size: int,
        shape: Sequence[int],
        beyond: Sequence[tuple[int, int]],
        *,
        incomplete: bool,
        precision: str,
        modified: float,
    ) -> None:
        self.size, self._dim = size, len(shape)
        self._incomplete, self._precision, self._modified = incomplete, precision, float(modified)
        self._shape = (1,) * (3 - len(shape)) + tuple(shape)
        self._beyond = [NOTHING] * 2 * (3 - len(shape)) + [end for ends in beyond for end in ends]
        self._plans: list[_Plan] = []  # That of the transpose is made when it is first needed.
        self._lines = self._sums = torch.empty(0)

    def can_take(self, coefficients: Coefficients) -> bool:
        """Say whether these kernels apply to a stencil, and are worth compiling for it."""
        centre = coefficients[(0,) * self._dim]
        others = [c for offset, c in coefficients.items() if any(offset)]
        return (
            compile_time_size(self.size, math.prod(self._shape)) > 0
            and not SWEEPS.pick(centre, self.size).NEEDS_LEVELS
            and all(sum(map(abs, offset)) <= 1 for offset in coefficients)
            # Three points or fewer round a periodic axis are all coupled to each other.
            and all(
                n > 3 or end != WRAP for n, end in zip(self._shape, self._beyond[::2], strict=True)
            )
            and all(c.ndim - self._dim < FULL_KIND and c.sum().isfinite() for c in others)
        )

    def update(self, coefficients: Coefficients) -> None:
        """Factor a stencil; raise SingularBlockError for the first point that fails."""
        n, points = self.size, math.prod(self._shape)
        padding = (0,) * (3 - self._dim)
        given = {offset + padding: c[(None,) * len(padding)] for offset, c in coefficients.items()}
        centre = promoted(given[0, 0, 0], 3, FULL_KIND, n).contiguous()
        couplings = [
            promoted(given.get(offset, centre.new_zeros(1, 1, 1)), 3, DIAGONAL_KIND, n)
            for offset in _DIRECTIONS
        ]
        spare = [plan.inverses for plan in self._plans[:1] if plan.inverses.dtype == centre.dtype]
        self._plans = []
        plan = self._plan(
            couplings, spare[0] if spare else allocate((points, n, n), centre.dtype, centre.device)
        )
        if not len(self._lines):
            self._lines = centre.new_zeros(2, self._shape[2], n)
            self._sums = allocate((points if self._modified else 0, n), centre.dtype, centre.device)
        plan.table[CENTRE, 1:BEYOND] = over_grid(centre, self._shape).stride()[:3]
        extremes, limits = np.empty(4), limits_for(centre.dtype)
        arguments = (
            plan.table,
            plan.couplings.data_ptr(),
            *self._shape,
            self._incomplete,
            self._modified,
            *(tensor.data_ptr() for tensor in (centre, plan.inverses, self._sums)),
        )
        failed = star_factor(TYPE_NAMES[centre.dtype], n)(*arguments, extremes)
        if failed < 0 and extremes[3] >= limits.cancellation:
            roundings = allocate((points, n), centre.dtype, centre.device)
            failed = first_singular_point(TYPE_NAMES[centre.dtype], n)(
                *arguments, roundings.data_ptr(), (limits.roundings, limits.carried, limits.kept)
            )
        if failed >= 0:
            raise SingularBlockError([failed])
        self._plans = [self._narrowed(plan, torch.from_numpy(extremes))]

    def _plan(self, couplings: list[Tensor], inverses: Tensor) -> _Plan:
        """Copy the couplings, so that a lagged preconditioner does not change with its matrix."""
        flat = torch.cat([coupling.flatten() for coupling in couplings])
        table = np.zeros((CENTRE + 1, BEYOND + 1), np.int64)
        parts = flat.split([coupling.numel() for coupling in couplings])
        views = [part.view(c.shape) for part, c in zip(parts, couplings, strict=True)]
        for row, view, end in zip(table, views, self._beyond, strict=False):
            row[:] = view.storage_offset(), *over_grid(view, self._shape).stride()[:3], end
        return _Plan(table, flat, views, inverses)

    def _narrowed(self, plan: _Plan, extremes: Tensor) -> _Plan:
        wide = plan.inverses
        if must_stay_wide(self._precision, wide.dtype, extremes[:2], extremes[2]).any():
            return plan
        narrow_dtype = storage_dtypes("single", wide.dtype)[0]
        narrow = plan._replace(inverses=allocate(wide.shape, narrow_dtype, wide.device).copy_(wide))
        return (
            narrow
            if rounding_is_harmless(self._precision, self._sweep, narrow, plan, wide)
            else plan
        )

    def solve(self, x: Tensor, out: Tensor, transpose: bool) -> None:
        """Write M⁻¹ x, or M⁻ᵀ x, into `out`. Both are flat and contiguous, and may be one."""
        if transpose and len(self._plans) == 1:
            # A point's coupling in the transpose is its neighbour's coupling to it.
            couplings = [
                self._plans[0].directions[d ^ 1].roll(1 - 2 * (d & 1), d // 2) for d in range(6)
            ]
            self._plans.append(self._plan(couplings, self._plans[0].inverses.mT.contiguous()))
        self._sweep(self._plans[transpose], x, out)

    def _sweep(self, plan: _Plan, x: Tensor, out: Tensor, transpose: bool = False) -> None:
        for backward in (False, True):
            star_sweep(TYPE_NAMES[x.dtype], TYPE_NAMES[plan.inverses.dtype], self.size, backward)(
                plan.table,
                plan.couplings.data_ptr(),
                *self._shape,
                *(tensor.data_ptr() for tensor in (plan.inverses, self._lines, x, out)),
            )

    def rows_by_storage(self) -> Counter[torch.dtype]:
        """Return how many block rows are stored in each dtype."""
        return Counter({plan.inverses.dtype: len(plan.inverses) for plan in self._plans[:1]})

    @property
    def nbytes(self) -> int:
        planned = sum(plan.couplings.nbytes + plan.inverses.nbytes for plan in self._plans)
        return planned + self._lines.nbytes + self._sums.nbytes
