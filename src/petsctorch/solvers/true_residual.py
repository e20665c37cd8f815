"""Solve until the true residual is small, however the rows are scaled. All collective.

A Krylov method's own norm may see only the largest rows, or only what the preconditioner shows it.
So its answer is corrected, by solves for the residual, until ‖b − A x‖ / ‖b‖ is small with the rows
brought to one size. That alone would overlook a source in large rows, such as those of a good
conductor, so it must be small as given too, unless all that is left of it is rounding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from petsc4py import PETSc

from petsctorch.solvers.database import reason_name
from petsctorch.solvers.row_scaling import LARGEST_SAFE

_Reason = PETSc.KSP.ConvergedReason

_EPS = float(np.finfo(PETSc.RealType).eps)
# Of a row of size 1, relative to the largest unknown.
_ROUNDING = 32 * _EPS
# Long rows may leave this many times more, which shows once corrections stall.
_LONG_ROWS = 32
# Where rounding alone leaves more, the matrix is as good as singular.
_MOST_ROUNDING = 1e-4
# If a correction to this tolerance gains nothing, no other will.
_THOROUGH = 1e-4
# PETSc's default, which stands for none.
_NO_ATOL = 1e-50


@dataclass(frozen=True)
class Equations:
    """A x = b; or Aᵀ x = b, given `column_factors`, which bring the scaled columns to size 1."""

    matrix: PETSc.Mat
    row_factors: PETSc.Vec
    is_scaled: bool  # whether the KSP's operator is `matrix` with its rows scaled
    column_factors: PETSc.Vec | None = None
    # Real vectors that are normal to every product of a singular A, or of Aᵀ.
    unreachable: Sequence[PETSc.Vec] = ()


class Verdict(NamedTuple):
    converged: bool
    reason: str
    iterations: int
    plain: float  # the relative residual of the rows as given
    scaled: float  # and with rows of one size
    tolerance: float


class _Residual(NamedTuple):
    plain: float
    scaled: float
    rounding: float  # the share of the scaled residual's largest entry that rounding explains

    def meets(self, tolerance: float) -> bool:
        return self.scaled <= tolerance and (self.plain <= tolerance or self.rounding >= 1)

    def reduction_to(self, tolerance: float) -> float:
        of_plain = max(tolerance / self.plain, self.rounding) if self.plain else 1
        return min(of_plain, tolerance / self.scaled if self.scaled else 1)


def checked_solve(ksp: PETSc.KSP, equations: Equations, b: PETSc.Vec, x: PETSc.Vec) -> Verdict:
    """Solve into `x`. The KSP's limit on iterations counts for all corrections together."""
    settings = ksp.getTolerances()
    vectors = b.copy(), b.duplicate()
    try:
        return _Refinement(ksp, equations, b, x, *vectors).run()
    finally:
        ksp.setTolerances(*settings)
        for vector in vectors:
            vector.destroy()


class _Refinement:
    def __init__(
        self,
        ksp: PETSc.KSP,
        equations: Equations,
        b: PETSc.Vec,
        x: PETSc.Vec,
        residual: PETSc.Vec,
        work: PETSc.Vec,
    ) -> None:
        self._ksp, self._equations = ksp, equations
        self._b, self._x, self._residual, self._work = b, x, residual, work
        self._transpose = equations.column_factors is not None
        self._weights = equations.column_factors or equations.row_factors
        self._plain_size, self._scaled_size = (norm or 1.0 for norm in self._norms(b))

    def run(self) -> Verdict:
        ksp = self._ksp
        rtol, atol, _, most_iterations = ksp.getTolerances()
        tolerance = max(rtol, atol / self._plain_size if atol > _NO_ATOL else 0)
        self._x.zeroEntries()
        best, reduction, iterations = _Residual(1, 1, 0), min(tolerance, 0.9), 0
        while True:
            ksp.setTolerances(rtol=reduction, atol=0, max_it=most_iterations - iterations)
            self._correct()
            iterations, code = iterations + ksp.its, ksp.getConvergedReason()
            now = self._measure()
            if code == _Reason.CONVERGED_ITS:  # Such as preonly, which aims at no tolerance.
                converged = now.meets(max(tolerance, math.sqrt(tolerance)))
                break
            converged = now.meets(tolerance)
            # GMRES breaks down where its estimate parts from the residual, which this mends.
            may_mend = code == _Reason.DIVERGED_BREAKDOWN
            # Beside a correction's tiny residual, a passing rise looks like divergence.
            may_mend |= code == _Reason.DIVERGED_DTOL and iterations > ksp.its
            if converged or (code < 0 and not may_mend):
                break
            gained = now.scaled < best.scaled / 2 or now.plain < best.plain / 2
            can_go_on = iterations < most_iterations and math.isfinite(now.plain + now.scaled)
            if now.rounding >= 1 / _LONG_ROWS and not (gained and can_go_on):
                converged = now.scaled <= max(math.sqrt(tolerance), _MOST_ROUNDING)
            if converged or not can_go_on or not (gained or reduction > _THOROUGH):
                break
            wanted = max(min(now.reduction_to(tolerance) / 2, 0.1), tolerance, _ROUNDING)
            reduction = min(wanted, 0.1) if gained else reduction * _THOROUGH
            best = _Residual(min(best.plain, now.plain), min(best.scaled, now.scaled), 0)
            self._drop_rounding()
            self._make_reachable()
        reason = reason_name(_Reason, _Reason.CONVERGED_RTOL if converged and code < 0 else code)
        if code > 0 and not converged:
            reason = "DIVERGED_TRUE_RESIDUAL"
        return Verdict(converged, reason, iterations, now.plain, now.scaled, tolerance)

    def _correct(self) -> None:
        residual, correction = self._residual, self._work
        factors = self._equations.row_factors if self._equations.is_scaled else None
        if factors and not self._transpose:
            residual.pointwiseMult(residual, factors)
        # PETSc's MINRES stops at once if the solution is large in the preconditioner's norm.
        unit = _made_safe(residual, 1 if self._ksp.getType() == "minres" else LARGEST_SAFE)
        correction.zeroEntries()
        (self._ksp.solveTranspose if self._transpose else self._ksp.solve)(residual, correction)
        if factors and self._transpose:
            correction.pointwiseMult(correction, factors)
        self._x.axpy(unit, correction)

    def _measure(self) -> _Residual:
        matrix, x, work = self._equations.matrix, self._x, self._work
        (matrix.multTranspose if self._transpose else matrix.mult)(x, self._residual)
        self._residual.aypx(-1.0, self._b)
        plain, scaled = self._norms(self._residual)
        work.pointwiseMult(self._residual, self._weights)
        peak = work.norm(PETSc.NormType.INFINITY)
        if self._transpose:  # The scaled system's unknowns.
            work.pointwiseDivide(x, self._equations.row_factors)
        floor = _ROUNDING * (work if self._transpose else x).norm(PETSc.NormType.INFINITY)
        return _Residual(
            plain / self._plain_size, scaled / self._scaled_size, floor / peak if peak else 1
        )

    def _norms(self, vector: PETSc.Vec) -> tuple[float, float]:
        work = vector.copy(self._work)
        plain = _made_safe(work) * work.norm()
        work.pointwiseMult(vector, self._weights)
        return float(plain), float(_made_safe(work) * work.norm())

    def _drop_rounding(self) -> None:
        """In a row with a huge penalty, rounding alone would outweigh all the other rows."""
        residual = self._residual.array
        residual[abs(residual) <= 4 * _EPS * abs(self._b.array_r)] = 0

    def _make_reachable(self) -> None:
        """Take what rounding has made inconsistent out of each row by its size.

        PETSc would take it evenly, and so leave the rounding of large rows in small ones.
        """
        if not (normals := self._equations.unreachable):
            return
        weighted, products = self._work, []
        for normal in normals:
            weighted.pointwiseDivide(normal, self._weights)
            products.append([weighted.dot(other) for other in normals])
        amounts = np.linalg.solve(products, [self._residual.dot(each) for each in normals])
        for normal, amount in zip(normals, amounts, strict=True):
            weighted.pointwiseDivide(normal, self._weights)
            self._residual.axpy(-amount, weighted)


def _made_safe(vector: PETSc.Vec, most: float = LARGEST_SAFE) -> float:
    """Divide a vector whose norm could overflow or vanish by its peak, and return the divisor."""
    peak = vector.norm(PETSc.NormType.INFINITY)
    if 1 / most < peak < most or not np.finfo(PETSc.RealType).tiny < peak < math.inf:
        return 1.0
    vector.scale(1 / peak)
    return float(peak)
