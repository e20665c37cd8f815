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
STILL_NEAR = 1e-2
# The tolerances of a probe's corrections. With no Krylov method each is one cycle.
_RTOLS, _MOST_CYCLES = (1e-2, 1e-5, 1e-9), 9


class ErrorBound:
    """It overwrites the balance's `work` and `last`. All is collective.

    Attributes:
        target: The scaled residual that keeps the error within `rtol`; 0 if none does, since the
            Jacobian is singular; None before the first `update`.
        iterations: Those of its linear solves.
    """

    def __init__(self, ksp: PETSc.KSP, balance: Balance, rtol: float) -> None:
        self._ksp, self._balance, self._rtol = ksp, balance, rtol
        self.target: float | None = None
        self.iterations = 0

    def update(self, *work: PETSc.Vec, keep_jacobian: bool) -> float:
        """As `find`, unless the state has hardly moved since."""
        balance = self._balance
        if self.target is not None:
            balance.work.waxpy(-1.0, balance.last, balance.v)
            if balance.relative_size(balance.work) < STILL_NEAR:
                return self.target
        balance.v.copy(balance.last)
        return self.find(*work, keep_jacobian=keep_jacobian)

    def find(self, *work: PETSc.Vec, keep_jacobian: bool) -> float:
        """Return the target for the present state, overwriting two `work` Vecs.

        A kept Jacobian keeps its preconditioner.
        """
        balance, self.target = self._balance, 0.0
        if balance.measure(keep_jacobian=keep_jacobian) >= 0:
            balance.complete_jacobian()
            if (amplification := self._amplification(*work)) < math.inf:
                self.target = max(self._rtol / amplification, ROUNDING)
        return self.target

    def _amplification(self, left: PETSc.Vec, step: PETSc.Vec) -> float:
        """Return the relative error that a scaled residual of 1 can hide.

        It solves once, roughly, for a residual of one sign. For diffusion that is the worst one.
        """
        balance, ksp, image = self._balance, self._ksp, self._balance.work
        species = len(balance.sizes)
        shares = 1 / torch.arange(1, species + 1, device=balance.equations.device).sqrt()
        torch.mul(by_cell(balance.row_sizes, "r"), shares, out=by_cell(left, "w"))
        allowed = _LEFT_OF_ONE if species == 1 else _LEFT_OF_SEVERAL
        tolerances, size = ksp.getTolerances(), 0.0
        ksp.setOperators(balance.matrix)
        rtols = (1e-2 if species == 1 else 1e-7, *_RTOLS)
        try:
            for rtol in rtols if ksp.getType() != "preonly" else rtols[:1] * _MOST_CYCLES:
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
