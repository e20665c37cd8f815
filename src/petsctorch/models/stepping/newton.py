"""End the nonlinear solve of a stage only when it meets the step's own tolerances.

PETSc's tests compare norms of whole vectors, in which a small species or a small region is lost.
They must hold as the options ask, and besides, the error left in each entry must be small beside
that entry's tolerance. The last update bounds that error, and so does the residual times the step.
On a large grid that alone may do, with the help of `thrift`.
"""

import ctypes
import math

import numpy as np
from petsc4py import PETSc

from petsctorch.kernels.norms import column_norms
from petsctorch.models.stepping.depletion import Depletion
from petsctorch.models.stepping.predictor import Predictor
from petsctorch.models.stepping.system import System, by_cell
from petsctorch.models.stepping.thrift import Thrift
from petsctorch.runtime import libpetsc
from petsctorch.solvers.choice import AUTOMATIC

_Reason = PETSc.SNES.ConvergedReason
_ITERATING = 0
# The share of the tolerances that a stage may use, and the tightest that rounding lets it meet.
_SHARE, _TIGHTEST_RTOL = 0.1, 1e-12
# Under error control a shorter step is a better cure than a line search or more iterations.
_MOST_ITERATIONS, _MOST_IDLE = 25, 5
# With fewer unknowns, rough solves cost more in checks than they save.
FEWEST_FOR_THRIFT = 4096
_SETS_THE_WAY = "snes_lag_preconditioner", "snes_lag_jacobian", "snes_mf_operator", "npc_snes_type"
_SETS_THE_END = "snes_rtol", "snes_atol", "snes_stol"


class Newton:
    """Watches the SNES of `ts`, whose options are set."""

    def __init__(
        self,
        ts: PETSc.TS,
        system: System,
        depletion: Depletion,
        rtol: float,
        unknowns: int,
        *,
        is_adaptive: bool,
    ) -> None:
        self._ts, self._system, self._depletion = ts, system, depletion
        self._rtol, self._atol = max(rtol, _TIGHTEST_RTOL), np.ones(1)
        snes, database = ts.getSNES(), PETSc.Options(ts.getOptionsPrefix())
        kind = snes.getType()
        self._is_newton = kind.startswith("newton")
        self._may_take_full_steps = kind == "newtonls"
        self._may_take_full_steps &= not database.hasName("snes_linesearch_type")
        if not kind.startswith("ksp") and not database.hasName("snes_convergence_test"):
            snes.setConvergenceTest(self._verdict)
        # The least residual of a stage, and the iteration at which it gives up without a smaller.
        self._least, self._deadline, self._patience = math.inf, 0.0, math.inf
        if is_adaptive and self._may_take_full_steps:
            snes.getLineSearch().setType("basic")
            if not database.hasName("snes_max_it"):
                snes.setTolerances(max_it=_MOST_ITERATIONS)
                self._patience = _MOST_IDLE
        self._bears_rises = self._patience < math.inf
        self._bears_rises &= not database.hasName("snes_divergence_tolerance")
        is_ours = kind == "newtonls" and database.getString("pc_python_type", "") == AUTOMATIC
        is_ours &= not any(map(database.hasName, _SETS_THE_WAY))
        self._is_large = unknowns >= FEWEST_FOR_THRIFT
        self._thrift = Thrift(ts, system, self._excess) if is_ours else None
        if is_ours and self._is_large:
            snes.setLineSearchPreCheck(self._mend)
        self._predictor = Predictor(system)
        self._may_end_early = is_adaptive and not any(map(database.hasName, _SETS_THE_END))
        self._allowed = _SHARE * math.sqrt(unknowns)
        # The share of its first norm that a stage's residual may keep, and what that comes to.
        self._goal = self._enough = 0.0

    def begin_step(self, atol: np.ndarray, has_empty_cells: bool) -> None:
        """An error within the tolerance might grow in empty cells, or turn them negative."""
        self._atol = atol
        if self._system.inertia is not None or self._depletion.is_active or not self._is_large:
            self._goal = 0.0
        elif self._may_end_early and not has_empty_cells:
            self._goal = math.inf
        else:
            self._goal = self._ts.getSNES().getTolerances()[0]

    def restart(self) -> None:
        self._predictor.forget()

    def destroy(self) -> None:
        self._predictor.destroy()
        self._thrift = None  # It closes a cycle.

    def follow_depletion(self) -> None:
        """The residual need not fall where a sink jumps, so a line search would fail."""
        if self._may_take_full_steps:
            snes = self._ts.getSNES()
            snes.getLineSearch().setType("basic")
            snes.setLineSearchPreCheck(self._depletion.limit_update)

    def _mend(self, _: PETSc.Vec, update: PETSc.Vec) -> bool:
        return self._thrift is not None and self._thrift.mend(update)

    def _verdict(self, snes: PETSc.SNES, iteration: int, norms: tuple[float, ...]) -> int:
        found = ctypes.c_int()
        arguments = libpetsc.PetscInt(iteration), *map(ctypes.c_double, norms), ctypes.byref(found)
        libpetsc.call("SNESConvergedDefault", snes, *arguments, None)
        reason = found.value
        is_depleting = self._depletion.is_active and self._may_take_full_steps
        # A stiff term's curvature can multiply the residual in a short update that was sound.
        if reason == _Reason.DIVERGED_DTOL and self._bears_rises and norms[1] < norms[0]:
            reason = _ITERATING
        if reason < 0 and not (is_depleting and reason == _Reason.DIVERGED_DTOL):
            return reason
        if self._system.solves_for_slope:  # The residual is the slope less the rates.
            slope, residual = snes.getSolution(), snes.getFunction()[0]
            if slope.norm():  # One from before a restart may be so large as to swamp them.
                slope.zeroEntries()
                snes.computeFunction(slope, residual)
            slope.axpy(-1.0, residual)
            return _Reason.CONVERGED_FNORM_RELATIVE
        if reason != _ITERATING or (is_depleting and iteration):
            is_exact = self._is_exact(snes, iteration, norms, is_depleting)
            reason = (reason if reason > 0 else _Reason.CONVERGED_SNORM_RELATIVE) * is_exact
        if not iteration or norms[2] < self._least or is_depleting:
            self._least, self._deadline = norms[2], iteration + self._patience
        if not reason and iteration >= self._deadline:
            return _Reason.DIVERGED_MAX_IT
        if self._thrift is None:
            return reason
        if self._depletion.is_active:
            self._thrift.distrust()
        norm, predicts = norms[2], self._thrift.is_rough(self._goal)
        if not iteration:
            self._enough = self._goal * norm if self._goal < math.inf else math.inf
            if predicts and not reason:
                norm = self._predictor.improve(snes, norm)
        if not self._thrift.ends(iteration, norm, self._ts.getTimeStep(), self._enough, reason > 0):
            return _ITERATING
        if predicts:
            self._predictor.remember(snes.getSolution())
        return reason or _Reason.CONVERGED_SNORM_RELATIVE

    def _is_exact(
        self, snes: PETSc.SNES, iteration: int, norms: tuple[float, ...], is_depleting: bool
    ) -> bool:
        _, update_norm, residual_norm = norms
        tests = [(residual_norm, self._ts.getTimeStep(), snes.getFunction()[0])]
        if self._is_newton and self._system.inertia is not None:
            tests = []  # The residual of an algebraic equation bounds nothing.
        if iteration and self._is_newton and (self._depletion.is_settled or not is_depleting):
            tests.append((update_norm, 1.0, snes.getSolutionUpdate()))
        # The plain norms settle most cases, with no pass over the vectors.
        least = self._allowed * self._atol.min()
        return any(norm * factor <= least for norm, factor, _ in tests) or any(
            self._excess(vec) * factor <= 1 for _, factor, vec in tests
        )

    def _excess(self, vec: PETSc.Vec) -> float:
        """Return the size of `vec`, over what a stage may leave of the tolerances."""
        state = by_cell(self._ts.getSNES().getSolution(), "r")
        own = column_norms(by_cell(vec, "r"), state, self._rtol, self._atol)[2].sum()
        return math.sqrt(vec.comm.tompi4py().allreduce(own)) / self._allowed
