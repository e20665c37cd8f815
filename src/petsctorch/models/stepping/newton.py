"""End the nonlinear solve of a stage only when it meets the step's own tolerances.

PETSc's tests compare norms of whole vectors, in which a small species or a small region is lost.
They must hold as the options ask, and besides, the error left in each entry must be small beside
that entry's tolerance. The last update bounds that error, and so does the residual times the step.
"""

import ctypes
import math

import numpy as np
import torch
from petsc4py import PETSc

from petsctorch.models.stepping.depletion import Depletion
from petsctorch.models.stepping.system import System, by_cell
from petsctorch.runtime import libpetsc

_Reason = PETSc.SNES.ConvergedReason
_ITERATING = 0
# The share of the tolerances that a stage may use, and the tightest that rounding lets it meet.
_SHARE, _TIGHTEST_RTOL = 0.1, 1e-12
# Under error control a shorter step is a better cure than a line search or more iterations.
_MOST_ITERATIONS = 25


class Newton:
    """Watches the SNES of `ts`, whose options are set. The stepper keeps `atol` up to date."""

    def __init__(
        self, ts: PETSc.TS, system: System, depletion: Depletion, rtol: float, *, is_adaptive: bool
    ) -> None:
        self._ts, self._system, self._depletion = ts, system, depletion
        self._rtol, self.atol = max(rtol, _TIGHTEST_RTOL), np.ones(1)
        snes, database = ts.getSNES(), PETSc.Options(ts.getOptionsPrefix())
        kind = snes.getType()
        self._is_newton = kind.startswith("newton")
        self._may_take_full_steps = kind == "newtonls"
        self._may_take_full_steps &= not database.hasName("snes_linesearch_type")
        if not kind.startswith("ksp") and not database.hasName("snes_convergence_test"):
            snes.setConvergenceTest(self._verdict)
        if is_adaptive and self._may_take_full_steps:
            snes.getLineSearch().setType("basic")
            if not database.hasName("snes_max_it"):
                snes.setTolerances(max_it=_MOST_ITERATIONS)

    def follow_depletion(self) -> None:
        """The residual need not fall where a sink jumps, so a line search would fail."""
        if self._may_take_full_steps:
            snes = self._ts.getSNES()
            snes.getLineSearch().setType("basic")
            snes.setLineSearchPreCheck(self._depletion.limit_update)

    def _verdict(self, snes: PETSc.SNES, iteration: int, norms: tuple[float, ...]) -> int:
        state_norm, update_norm, residual_norm = norms
        found = ctypes.c_int()
        arguments = libpetsc.PetscInt(iteration), *map(ctypes.c_double, norms), ctypes.byref(found)
        libpetsc.call("SNESConvergedDefault", snes, *arguments, None)
        reason = found.value
        is_depleting = self._depletion.is_active and self._may_take_full_steps
        if reason < 0 and not (is_depleting and reason == _Reason.DIVERGED_DTOL):
            return reason
        if self._system.solves_for_slope:
            is_exact = residual_norm <= _TIGHTEST_RTOL * state_norm
            return _Reason.CONVERGED_FNORM_RELATIVE if is_exact else _ITERATING
        if reason == _ITERATING and not (is_depleting and iteration):
            return reason

        tests = [(residual_norm, self._ts.getTimeStep(), snes.getFunction()[0])]
        if self._is_newton and self._system.inertia is not None:
            tests = []  # The residual of an algebraic equation bounds nothing.
        if iteration and self._is_newton and (self._depletion.is_settled or not is_depleting):
            tests.append((update_norm, 1.0, snes.getSolutionUpdate()))
        allowed = _SHARE * math.sqrt(snes.getSolution().getSize())
        # The plain norms settle most cases, with no pass over the vectors.
        if any(norm * factor <= allowed * self.atol.min() for norm, factor, _ in tests) or any(
            self._weighted_norm(snes, vec) * factor <= allowed for _, factor, vec in tests
        ):
            return reason if reason > 0 else _Reason.CONVERGED_SNORM_RELATIVE
        return _ITERATING

    def _weighted_norm(self, snes: PETSc.SNES, vec: PETSc.Vec) -> float:
        weights = by_cell(snes.getSolution(), "r").abs().mul_(self._rtol)
        weights += torch.from_numpy(self.atol).to(weights.device)
        own = float(torch.div(by_cell(vec, "r"), weights, out=weights).square_().sum())
        return math.sqrt(snes.comm.tompi4py().allreduce(own))
