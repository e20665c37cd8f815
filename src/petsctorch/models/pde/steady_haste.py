"""Newton's method with whole steps and rough linear solves, for as long as the steps shrink.

A rough solve may raise the residual while it lowers the error, so no line search could judge it.
The steps' own sizes do, as in P. Deuflhard's test of natural monotonicity.
"""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
from petsc4py import PETSc

from petsctorch.models.pde.steady_balance import Balance
from petsctorch.models.pde.steady_error import STILL_NEAR, ErrorBound
from petsctorch.models.pde.steady_newton import STALE, TIGHTEST
from petsctorch.solvers import choice
from petsctorch.solvers.pc.multigrid.preconditioner import BEARS_ROUNDING

_Reason = PETSc.SNES.ConvergedReason
_CYCLES, _FLEXIBLE, _SAFE = "preonly", "fgmres", "gmres"
# A step that is not this much shorter than the last is a stall, of which so many are borne.
_SHRINKS, _MOST_STALLS = 0.8, 2
# After a step this small beside the state, that is near enough to bound its error.
_NEAR = 2e-2
# The roughest linear solve, for one species and for several.
_LOOSEST, _LOOSEST_OF_SEVERAL = 3e-2, 1e-3
# Cycles that leave more than this need a Krylov method, unless the state has moved by that.
_SLOW, _MOVED = 0.25, 0.1
# A cycle falls short of the error by much the same share each time, which its step makes up for.
_STRETCHES = 0.7, 1.4
# The species get new units once their sizes differ by this factor.
_UNEVEN = 8
# A rough solve that takes so many times the iterations of the first is at a state that has strayed.
# One by FGMRES is given up sooner.
_HARDER, _EASY = {_CYCLES: 1, _FLEXIBLE: 2.5, _SAFE: 5}, 20


class Haste:
    """The context of a Python SNES, which it sets up from the options. All is collective.

    For one species a multigrid cycle is a solver in itself. While it does well, one cycle is a
    step, which spares the products, the memory and the extra cycles of a Krylov method. For several
    it is FGMRES, whose cycles are cheaper, while that does well. Otherwise it is GMRES, which
    measures the error and not the residual.
    """

    def __init__(self, snes: PETSc.SNES, balance: Balance) -> None:
        self._balance = balance
        self.nonlinear_iterations = self.linear_iterations = 0
        snes.setType(PETSc.SNES.Type.PYTHON)
        snes.setPythonContext(self)
        snes.setFunction(lambda _, v, out: balance.write_residual(v, out), balance.residual)
        snes.setJacobian(lambda _, v, *mats: balance.write_jacobian(v), balance.matrix)
        snes.setFromOptions()
        self._bound = ErrorBound(snes.ksp, balance, snes.getTolerances()[0])
        self._method, self._length, self._last_square = _SAFE, 1.0, 0.0
        self._usual_iterations = math.inf
        # How far the state has moved since the preconditioner's set-up, and since the bound's.
        self._moved = self._since_bound = 0.0

    @property
    def _is_cycling(self) -> bool:
        return self._method == _CYCLES

    def solve(self, snes: PETSc.SNES, _: PETSc.Vec, v: PETSc.Vec) -> None:
        """PETSc calls this, after the balance has been measured."""
        reason = self._iterate(snes, v)
        self.linear_iterations += self._bound.iterations
        snes.setIterationNumber(self.nonlinear_iterations)
        snes.setConvergedReason(reason)

    def _iterate(self, snes: PETSc.SNES, v: PETSc.Vec) -> int:
        balance, ksp, update = self._balance, snes.ksp, snes.getSolutionUpdate()
        balance.rescale()
        first = norm = self._residual_norm(snes)
        self._renew(snes)
        has_cycles = choice.is_multigrid(ksp.pc)
        if has_cycles and len(balance.sizes) == 1:
            self._use(ksp, _CYCLES)
        tolerance, _, _, most = snes.getTolerances()
        rtol = loosest = self._loosest()
        last, least, stalls = math.inf, math.inf, 0
        while self.nonlinear_iterations < most:
            self._solve_for(update, ksp, rtol, is_rough=rtol >= loosest)
            if ksp.reason < 0:
                is_first = not self.nonlinear_iterations
                return _Reason.DIVERGED_LINEAR_SOLVE if is_first else _Reason.DIVERGED_LINE_SEARCH
            balance.spare_idle_rows(balance.residual, update)
            v.axpy(-self._length_of(update), update)
            self.nonlinear_iterations += 1
            # A guess's residual may lie in rows at walls alone, which are tiny beside the others.
            if has_cycles and self.nonlinear_iterations == 1 and not self._is_cycling:
                self._use(ksp, _FLEXIBLE)
            size, before, norm = balance.follow(update), norm, self._residual_norm(snes)
            self._moved, self._since_bound = self._moved + size, self._since_bound + size
            if not math.isfinite(norm):
                break
            needed, rate = 0.0, size / last if last else 1.0
            has_stalled = rate > _SHRINKS
            if size <= _NEAR:
                if not (target := self._target(snes)):
                    return _Reason.DIVERGED_LOCAL_MIN
                # The bound has shown that cycles reach every error, so they measure it too.
                is_brisk = self._is_cycling and rate < _SLOW and norm < _SLOW * before
                if is_brisk and size <= tolerance and norm <= tolerance * first:
                    return _Reason.CONVERGED_FNORM_RELATIVE
                if (residual := balance.scaled_norm(balance.residual)) <= target:
                    return _Reason.CONVERGED_FNORM_ABS
                needed = 0.3 * target / residual
                has_stalled &= size > tolerance or residual > _SHRINKS * least
                least = min(least, residual)
                if has_stalled and self._method == _FLEXIBLE:
                    self._use(ksp, _SAFE)
            if (stalls := stalls + has_stalled) > _MOST_STALLS:
                break
            self._prepare(snes, size, rate > _SLOW)
            loosest = self._loosest() if size > _NEAR else loosest
            # A solve need be no more exact than the next step is, by the curvature.
            rtol = min(0.3 * size * max(size, rtol), loosest)
            rtol = max(min(needed, _LOOSEST) if needed > 0.03 * rtol else rtol, TIGHTEST)
            last = size
        return _Reason.DIVERGED_LINE_SEARCH

    def _loosest(self) -> float:
        """A species with a sharp peak counts for little in a 2-norm, yet must be solved for."""
        if len(self._balance.sizes) == 1:
            return _LOOSEST
        norms = self._balance.norms()
        share = norms.min() / (norms.max() or 1.0)
        return float(np.clip(_LOOSEST * share, TIGHTEST, _LOOSEST_OF_SEVERAL))

    def _solve_for(self, update: PETSc.Vec, ksp: PETSc.KSP, rtol: float, *, is_rough: bool) -> None:
        ksp.setTolerances(rtol=rtol)
        with self._patience(ksp, is_rough=is_rough):
            ksp.solve(self._balance.residual, update)
        self.linear_iterations += ksp.its
        if not self.nonlinear_iterations:
            self._usual_iterations = max(ksp.its, _EASY)
        elif ksp.reason < 0 and self._method == _FLEXIBLE:
            self._use(ksp, _SAFE)
            self._solve_for(update, ksp, rtol, is_rough=is_rough)

    @contextlib.contextmanager
    def _patience(self, ksp: PETSc.KSP, *, is_rough: bool = False) -> Iterator[None]:
        most = ksp.max_it
        if is_rough or self._method == _FLEXIBLE:
            ksp.max_it = int(min(most, _HARDER[self._method] * self._usual_iterations))
        yield
        ksp.max_it = most

    def _length_of(self, update: PETSc.Vec) -> float:
        """Return the length that would have been best for the last cycle's correction."""
        if not self._is_cycling:
            return 1.0
        last = self._balance.work
        if self._last_square and (gained := 1 - update.dot(last) / self._last_square) > 0:
            self._length = float(np.clip(self._length / gained, *_STRETCHES))
        self._last_square = update.norm() ** 2
        update.copy(last)
        return self._length

    def _residual_norm(self, snes: PETSc.SNES) -> float:
        balance = self._balance
        snes.computeFunction(balance.v, balance.residual)
        snes.monitor(self.nonlinear_iterations, norm := balance.residual.norm())
        return float(norm)

    def _prepare(self, snes: PETSc.SNES, size: float, is_slow: bool) -> None:
        """Bring the Jacobian and its preconditioner as far up to date as the next step needs."""
        balance = self._balance
        if self._is_cycling and self._moved > _MOVED:
            # Until the steps slow down or have come near, a new set-up would soon be stale too.
            if is_slow or size < _MOVED * self._moved:
                self._renew(snes)
            return
        if self._is_cycling and is_slow and size < self._moved:
            self._use(snes.ksp, _SAFE)
        if size > STALE and np.ptp(np.log2(balance.sizes)) > math.log2(_UNEVEN):
            balance.measure()
            balance.rescale()
            snes.computeFunction(balance.v, balance.residual)
        if self._moved > STALE:
            self._renew(snes)
        elif not self._is_cycling:
            balance.write_jacobian(balance.v)

    def _renew(self, snes: PETSc.SNES) -> None:
        balance, ksp, self._moved = self._balance, snes.ksp, 0.0
        self._length, self._last_square = 1.0, 0.0
        snes.computeJacobian(balance.v, balance.matrix)
        ksp.setOperators(balance.matrix)
        ksp.pc.setReusePreconditioner(False)
        ksp.pc.setUp()
        ksp.pc.setReusePreconditioner(True)

    def _use(self, ksp: PETSc.KSP, method: str) -> None:
        self._method = method
        ksp.setType(method)
        ksp.setAttr(BEARS_ROUNDING, self._is_cycling)  # Each step starts from the true residual.
        ksp.setGMRESRestart(PETSc.Options(ksp.getOptionsPrefix()).getInt("ksp_gmres_restart"))

    def _target(self, snes: PETSc.SNES) -> float:
        balance, bound = self._balance, self._bound
        if bound.target is None or self._since_bound > STILL_NEAR:
            work = balance.residual, snes.getSolutionUpdate()
            with self._patience(snes.ksp):
                bound.find(*work, keep_jacobian=False)
            if not bound.target and self._method != _SAFE:
                self._use(snes.ksp, _SAFE)
                bound.find(*work, keep_jacobian=False)
            snes.computeFunction(balance.v, balance.residual)
            self._since_bound = self._last_square = 0.0
        return bound.target or 0.0
