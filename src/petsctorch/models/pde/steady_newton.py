"""PETSc's SNES on a steady balance, judged by the residual with its rows brought to one size.

The linear solver keeps the rows as they are, since scaling each would spoil their symmetry, and
multigrid's coarse grids.
"""

import ctypes
import math

import numpy as np
import torch
from petsc4py import PETSc

from petsctorch.models.pde.steady_balance import Balance
from petsctorch.models.stepping.system import by_cell
from petsctorch.runtime import libpetsc
from petsctorch.solvers.database import reason_name

# No iteration can promise a smaller scaled residual.
ROUNDING = 32 * float(np.finfo(float).eps)

_Reason, _NORM_2 = PETSc.SNES.ConvergedReason, PETSc.NormType.NORM_2
_LENGTHS = (1.0, 0.5, 0.25, 0.1, 1e-2, 1e-3, 1e-4, 1e-6, 1e-8)
# With this many steps cut to a hundredth, Newton's method is creeping towards no solution.
_SHORT, _MOST_SHORT_STEPS = 1e-2, 4
# An update this small beside the state needs no search, which rounding might defeat.
_SAFE_UPDATE = 1e-4
# What a probe may leave of its right-hand side. If the matrix is singular it leaves the whole of
# a single species', but several species' may nearly cancel.
_LEFT_OF_ONE, _LEFT_OF_SEVERAL = 0.3, 3e-3


class Newton:
    """Sets `snes` up from the options. All is collective.

    Attributes:
        failure: Why the last `run` failed.
    """

    def __init__(self, snes: PETSc.SNES, balance: Balance) -> None:
        self._snes, self._balance, self.failure = snes, balance, ""
        self.nonlinear_iterations = self.linear_iterations = 0
        self._vecs = [balance.equations.new_vec() for _ in range(4)]
        snes.setFunction(lambda _, v, out: balance.write_residual(v, out), self._vecs[0])
        snes.setJacobian(self._write_jacobian, balance.matrix, balance.matrix)
        snes.setFromOptions()
        database = PETSc.Options(snes.getOptionsPrefix())
        self.is_newton = snes.getType().startswith("newton")
        if not database.hasName("snes_convergence_test"):
            snes.setConvergenceTest(self._verdict)
        if snes.getType() == "newtonls" and not database.hasName("snes_linesearch_type"):
            # PETSc's searches take the plain norm, in which a row such as u = 1 is lost.
            snes.getLineSearch().setType("basic")
            snes.setLineSearchPreCheck(self._search)
        if snes.ksp.getType() is None:  # The probe needs one, even if the method does not.
            snes.ksp.setFromOptions()

    def destroy(self) -> None:
        for vec in self._vecs:
            vec.destroy()

    def run(self, target: float | None = None) -> bool:
        """Solve to a scaled residual of `target`, or else as SNES's tolerances say."""
        snes = self._snes
        self._target, self._short_steps, self._is_stuck = target, 0, False
        snes.solve(None, self._balance.v)
        self.nonlinear_iterations += snes.getIterationNumber()
        self.linear_iterations += snes.getLinearSolveIterations()
        self.failure = reason_name(_Reason, snes.getConvergedReason())
        if snes.getConvergedReason() == _Reason.DIVERGED_LINEAR_SOLVE:
            self.failure += f", {reason_name(PETSc.KSP.ConvergedReason, snes.ksp.reason)}"
        return bool(snes.getConvergedReason() > 0)

    def amplification(self) -> float:
        """Return the relative error that a scaled residual of 1 can hide; inf if singular.

        It solves once, roughly, for a residual of one sign. For diffusion that is the worst one.
        """
        balance, ksp = self._balance, self._snes.ksp
        left, step, image = self._vecs[1:]
        species = len(balance.sizes)
        shares = 1 / torch.arange(1, species + 1, device=balance.equations.device).sqrt()
        torch.mul(by_cell(balance.row_sizes, "r"), shares, out=by_cell(left, "w"))
        allowed = _LEFT_OF_ONE if species == 1 else _LEFT_OF_SEVERAL
        tolerances, size = ksp.getTolerances(), 0.0
        ksp.setOperators(balance.matrix)
        try:
            for rtol in (allowed / 30, 1e-3, 1e-6, 1e-9):
                ksp.setTolerances(rtol=rtol, atol=0)
                ksp.solve(left, step)
                self.linear_iterations += ksp.its
                size += balance.relative_size(step)
                if ksp.reason < 0 or not size * ROUNDING < 1:
                    break
                balance.matrix.mult(step, image)
                left.axpy(-1.0, image)
                if balance.scaled_norm(left) <= allowed:
                    return size
            return math.inf
        finally:
            ksp.setTolerances(*tolerances)

    def _write_jacobian(self, _: PETSc.SNES, v: PETSc.Vec, *mats: PETSc.Mat) -> None:
        self._balance.write_jacobian(v)
        if mats[0] != mats[1]:  # A matrix-free operator learns its new state this way.
            mats[0].assemble()

    def _search(self, v: PETSc.Vec, update: PETSc.Vec) -> bool:
        """Shorten the update until the scaled residual falls; say whether it changed."""
        balance, (trial, residual) = self._balance, self._vecs[1:3]
        if balance.shift or balance.relative_size(update) < _SAFE_UPDATE:
            return False  # A shorter step in time is the better cure.
        for length in _LENGTHS:
            trial.waxpy(-length, update, v)
            balance.write_residual(trial, residual)
            if balance.scaled_norm(residual, _NORM_2) <= (1 - 1e-4 * length) * self._norm:
                break
        else:
            length = 0.0
        self._short_steps += length <= _SHORT
        self._is_stuck = not length or self._short_steps > _MOST_SHORT_STEPS
        if length < 1:
            update.scale(length)
        return length < 1

    def _verdict(self, snes: PETSc.SNES, iteration: int, norms: tuple[float, ...]) -> int:
        balance, residual = self._balance, snes.getFunction()[0]
        self._norm, found = balance.scaled_norm(residual, _NORM_2), ctypes.c_int()
        scaled = map(ctypes.c_double, (*norms[:2], self._norm))
        arguments = libpetsc.PetscInt(iteration), *scaled, ctypes.byref(found)
        libpetsc.call("SNESConvergedDefault", snes, *arguments, None)
        if self._is_stuck:
            return _Reason.DIVERGED_LINE_SEARCH
        if balance.shift and not iteration and found.value >= 0:
            return _Reason.ITERATING  # A step must show whether the state still moves.
        if balance.scaled_norm(residual) <= (self._target or ROUNDING):
            return _Reason.CONVERGED_FNORM_ABS
        return found.value if self._target is None else min(found.value, _Reason.ITERATING)
