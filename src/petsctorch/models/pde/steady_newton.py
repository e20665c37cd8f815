"""PETSc's SNES on a steady balance, judged by the residual with its rows brought to one size.

The linear solver keeps the rows as they are, since scaling each would spoil their symmetry, and
multigrid's coarse grids.
"""

import ctypes
import math

from petsc4py import PETSc

from petsctorch.models.pde.steady_balance import Balance
from petsctorch.models.pde.steady_error import ROUNDING, ErrorBound
from petsctorch.runtime import libpetsc
from petsctorch.solvers.database import reason_name

_Reason, _NORM_2 = PETSc.SNES.ConvergedReason, PETSc.NormType.NORM_2
_LENGTHS = (1.0, 0.5, 0.25, 0.1, 1e-2, 1e-3, 1e-4, 1e-6, 1e-8)
# With this many steps cut to a hundredth, Newton's method is creeping towards no solution.
_SHORT, _MOST_SHORT_STEPS = 1e-2, 4
# An update this small beside the state needs no search, which rounding might defeat.
_SAFE_UPDATE = 1e-4
# Once the residual has fallen this far, the state is near enough to bound its error.
_NEAR = 1e-3
# Far from the solution a rough linear solve gains as much as an exact one. But among several
# species, an error that is small in one may be large in the rate of another.
_LOOSEST, TIGHTEST = 1e-4, 1e-6
# A preconditioner serves until the state has moved by this share.
STALE = 0.3


class Newton:
    """Sets `snes` up from the options. All is collective.

    Args:
        may_economise: No option says how exact a linear solve is, or which solver makes it.

    Attributes:
        failure: Why the last `run` failed.
    """

    def __init__(self, snes: PETSc.SNES, balance: Balance, *, may_economise: bool) -> None:
        self._snes, self._balance, self.failure = snes, balance, ""
        self.nonlinear_iterations = self.linear_iterations = 0
        self._first_norm = self._fall_from = 1.0
        self._vecs = [balance.new_vec() for _ in range(3)]
        snes.setFunction(lambda _, v, out: balance.write_residual(v, out), self._vecs[0])
        snes.setJacobian(self._write_jacobian, balance.matrix, balance.matrix)
        snes.setFromOptions()
        database = PETSc.Options(snes.getOptionsPrefix())
        self.is_newton = snes.getType().startswith("newton")
        if not database.hasName("snes_convergence_test"):
            snes.setConvergenceTest(self._verdict)
        searches = snes.getType() == "newtonls" and not database.hasName("snes_linesearch_type")
        if searches:  # PETSc's searches take the plain norm, in which a row such as u = 1 is lost.
            snes.getLineSearch().setType("basic")
        if snes.getType() == "newtonls":
            snes.setLineSearchPreCheck(self._mend)
        elif not snes.getUseEW():  # That needs the hook itself.
            snes.ksp.setPostSolve(lambda _, *vecs: balance.spare_idle_rows(*vecs))
        self._searches = searches
        if snes.ksp.getType() is None:  # The bound needs one, even if the method does not.
            snes.ksp.setFromOptions()
        self._economises = may_economise and searches
        self._loosest = _LOOSEST if len(balance.sizes) == 1 else TIGHTEST
        self.bound = ErrorBound(snes.ksp, balance, snes.getTolerances()[0])

    def run(self) -> bool:
        """Solve a step in pseudo-time as SNES's tolerances say, or else to the bound's target."""
        snes = self._snes
        self._short_steps, self._is_stuck, self._moved = 0, False, math.inf
        self._last_size = 0.0
        snes.solve(None, self._balance.v)
        self.nonlinear_iterations += snes.getIterationNumber()
        self.linear_iterations += snes.getLinearSolveIterations()
        self.failure = reason_name(_Reason, snes.getConvergedReason())
        if snes.getConvergedReason() == _Reason.DIVERGED_LINEAR_SOLVE:
            self.failure += f", {reason_name(PETSc.KSP.ConvergedReason, snes.ksp.reason)}"
        return bool(snes.getConvergedReason() > 0)

    def is_within_bound(self) -> bool:
        target = self.bound.update(*self._vecs[1:], keep_jacobian=self.is_newton)
        return 0 < target >= self._balance.scaled_norm(self._snes.getFunction()[0])

    def stop_economising(self) -> bool:
        """Say whether it did economise."""
        if self._economises:
            self._snes.ksp.setTolerances(rtol=TIGHTEST)
            self._renew_preconditioner(True)
        did, self._economises = self._economises, False
        return did

    def _renew_preconditioner(self, renews: bool) -> None:
        libpetsc.call(
            "SNESSetLagPreconditioner", self._snes, libpetsc.PetscInt(1 if renews else -1)
        )
        self._moved = 0.0 if renews else self._moved

    def _write_jacobian(self, _: PETSc.SNES, v: PETSc.Vec, *mats: PETSc.Mat) -> None:
        self._balance.write_jacobian(v)
        if mats[0] != mats[1]:  # A matrix-free operator learns its new state this way.
            mats[0].assemble()

    def _verdict(self, snes: PETSc.SNES, iteration: int, norms: tuple[float, ...]) -> int:
        balance, residual = self._balance, snes.getFunction()[0]
        norm, found = balance.scaled_norm(residual, _NORM_2), ctypes.c_int()
        fall = norm / self._fall_from if iteration else 1.0
        self._first_norm, self._fall_from = self._first_norm if iteration else norm, norm or 1.0
        scaled = map(ctypes.c_double, (*norms[:2], norm))
        arguments = libpetsc.PetscInt(iteration), *scaled, ctypes.byref(found)
        libpetsc.call("SNESConvergedDefault", snes, *arguments, None)
        if self._is_stuck or found.value < 0:
            return _Reason.DIVERGED_LINE_SEARCH if self._is_stuck else found.value
        is_near = found.value > 0 or norm <= ROUNDING * math.sqrt(residual.size)
        if balance.shift:  # A step must show whether the state still moves.
            return _Reason.CONVERGED_FNORM_RELATIVE * bool(iteration and is_near)
        needed = 0.0
        is_near |= norm <= _NEAR * self._first_norm and self._last_size < STALE / 3
        if is_near or self.bound.target:
            if self.is_within_bound():
                return _Reason.CONVERGED_FNORM_ABS
            if not self.bound.target:
                return _Reason.DIVERGED_LOCAL_MIN
            self._fall_from = balance.scaled_norm(residual, _NORM_2)  # The sizes may be new.
            needed = self.bound.target / balance.scaled_norm(residual)
        if self._economises:
            rtol = max(0.1 * fall**1.5, 0.1 * needed, TIGHTEST)
            snes.ksp.setTolerances(rtol=min(rtol, self._loosest))
            self._renew_preconditioner(self._moved > STALE)
        return _Reason.ITERATING

    def _mend(self, v: PETSc.Vec, update: PETSc.Vec) -> bool:
        has_changed = self._balance.spare_idle_rows(self._snes.getFunction()[0], update)
        return (self._searches and self._search(v, update)) or has_changed

    def _search(self, v: PETSc.Vec, update: PETSc.Vec) -> bool:
        """Shorten the update until the scaled residual falls; say whether it changed."""
        balance, snes = self._balance, self._snes
        if balance.shift:
            return False  # A shorter step in time is the better cure.
        size = self._last_size = balance.relative_size(update, v)
        self._moved += size
        if size < _SAFE_UPDATE or self._lowers(v, update, 1.0, self._fall_from):
            return False
        residual = snes.getFunction()[0]
        if len(balance.sizes) > 1 and not snes.its:  # The guess may say little of their sizes.
            balance.allow_for(update)
            self._first_norm = self._fall_from = balance.scaled_norm(residual, _NORM_2)
            if self._lowers(v, update, 1.0, self._fall_from):
                return False
        norm = self._fall_from
        length = next((each for each in _LENGTHS if self._lowers(v, update, each, norm)), 0.0)
        self._short_steps += length <= _SHORT
        self._is_stuck = not length or self._short_steps > _MOST_SHORT_STEPS
        update.scale(length)
        return True

    def _lowers(self, v: PETSc.Vec, update: PETSc.Vec, length: float, norm: float) -> bool:
        trial, residual = self._vecs[1:3]
        trial.waxpy(-length, update, v)
        self._balance.write_residual(trial, residual)
        return self._balance.scaled_norm(residual, _NORM_2) <= (1 - 1e-4 * length) * norm
