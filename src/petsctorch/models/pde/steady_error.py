"""Say how small a steady solve's residual must be, from how much error it can hide."""

import math

import numpy as np
import torch
from petsc4py import PETSc

from petsctorch.models.pde.steady_balance import Balance
from petsctorch.models.stepping.system import by_cell

# No iteration can promise a smaller scaled residual.
ROUNDING = 32 * float(np.finfo(float).eps)

# What a probe may leave of its right-hand side. If the matrix is singular it leaves the whole of
# a single species', but several species' may nearly cancel.
_LEFT_OF_ONE, _LEFT_OF_SEVERAL = 0.5, 1e-2
# The sizes and a probe's result hold while the state moves by less than this share.
_STILL_NEAR = 1e-2


class ErrorBound:
    """It overwrites three `work` Vecs, and the balance's `last`. All is collective.

    Attributes:
        target: The scaled residual that keeps the error within `rtol`; 0 if none does, since the
            Jacobian is singular; None before the first `update`.
        iterations: Those of its linear solves.
    """

    def __init__(
        self, ksp: PETSc.KSP, balance: Balance, rtol: float, work: list[PETSc.Vec]
    ) -> None:
        self._ksp, self._balance, self._rtol, self._work = ksp, balance, rtol, work
        self.target: float | None = None
        self.iterations = 0

    def update(self, *, keep_jacobian: bool) -> float:
        """Return the target for the present state. A kept Jacobian keeps its preconditioner."""
        balance = self._balance
        if self.target is not None:
            self._work[0].waxpy(-1.0, balance.last, balance.v)
            if balance.relative_size(self._work[0]) < _STILL_NEAR:
                return self.target
        balance.v.copy(balance.last)
        self.target = 0.0
        if balance.measure(keep_jacobian=keep_jacobian) >= 0:
            balance.complete_jacobian()
            if (amplification := self._amplification()) < math.inf:
                self.target = max(self._rtol / amplification, ROUNDING)
        return self.target

    def _amplification(self) -> float:
        """Return the relative error that a scaled residual of 1 can hide.

        It solves once, roughly, for a residual of one sign. For diffusion that is the worst one.
        """
        balance, ksp, (left, step, image) = self._balance, self._ksp, self._work
        species = len(balance.sizes)
        shares = 1 / torch.arange(1, species + 1, device=balance.equations.device).sqrt()
        torch.mul(by_cell(balance.row_sizes, "r"), shares, out=by_cell(left, "w"))
        allowed = _LEFT_OF_ONE if species == 1 else _LEFT_OF_SEVERAL
        tolerances, size = ksp.getTolerances(), 0.0
        ksp.setOperators(balance.matrix)
        try:
            for rtol in (1e-2 if species == 1 else 1e-7, 1e-2, 1e-5, 1e-9):
                ksp.setTolerances(rtol=rtol, atol=0)
                ksp.solve(left, step)
                self.iterations += ksp.its
                size += balance.relative_size(step)
                if ksp.reason < 0 or not size * ROUNDING < 1:
                    break
                balance.matrix.mult(step, image)
                left.axpy(-1.0, image)
                if balance.scaled_norm(left) <= allowed:
                    return size / (1 - allowed)
            return math.inf
        finally:
            ksp.setTolerances(*tolerances)
