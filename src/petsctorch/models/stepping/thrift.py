"""Spend no more on the linear solves of a stage than its tolerances need.

A preconditioner is kept from stage to stage. On a large grid each solve is also only as exact as
will do, and what that would lose of a conserved total is put back.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from petsc4py import PETSc

from petsctorch.models.stepping.system import System, by_cell
from petsctorch.runtime import libpetsc
from petsctorch.solvers import choice

# An attribute of a TS: whether no option names its Krylov method.
KRYLOV_METHOD_IS_OPEN = "petsctorch_krylov_method_is_open"
_LOOSEST, _TIGHTEST = 3e-2, 1e-6
# A solve aims this far below what is needed, since one more would cost more.
_MARGIN, _MOST_LEAD = 0.3, 100
# A preconditioner is set up again once it has cost so many more iterations than a new one would
# have, or the step has changed by more than this factor: for Multigrid, and for the lighter ones.
_WORTH_A_SET_UP, _OTHER_STEP = {True: 6, False: 4}, {True: 3.0, False: 1.02}
# A kept one is suspect if the residual keeps more than this share.
_STALL = 0.3


class Thrift:
    """Steers the KSP of `ts`, where no option does. All is collective.

    Args:
        excess: Gives the size of a Vec, over what a stage may leave of the tolerances.
    """

    def __init__(self, ts: PETSc.TS, system: System, excess: Callable[[PETSc.Vec], float]) -> None:
        self._snes, self._system, self._excess = (snes := ts.getSNES()), system, excess
        self._usual_method = snes.ksp.getType() if ts.getAttr(KRYLOV_METHOD_IS_OPEN) else None
        database = PETSc.Options(snes.getOptionsPrefix())
        self._sets_rtol = not any(map(database.hasName, ("ksp_rtol", "snes_ksp_ew")))
        self._usual_rtol, self._is_kept = snes.ksp.rtol, False
        # Since the last set-up: the step then, the least iterations for a digit, and those above.
        self._step, self._pace, self._wasted = math.nan, math.inf, 0.0
        # In this stage: the residual's last norm, its last fall, and the last update.
        self._norm = self._fall = self._update = math.inf
        # In the last stage: the first update over its residual, and the second update over that.
        self._update_per_norm, self._first_share = math.inf, 1e-2
        # How much further the error falls than the residual, in which rough errors loom large.
        self._lead = 1.0

    @property
    def _is_cycle(self) -> bool:
        return choice.is_multigrid(self._snes.ksp.pc)

    def is_rough(self, goal: float) -> bool:
        """Say whether a stage with this `goal` is solved only as exactly as will do."""
        return bool(goal) and (goal == math.inf or self._is_cycle)

    def ends(self, iteration: int, norm: float, step: float, goal: float, has_ended: bool) -> bool:
        """Say whether the stage is solved, and if not, prepare the next linear solve.

        Args:
            goal: The norm that the residual may keep. With 0, solves are as usual.
            has_ended: Whether the usual tests hold.
        """
        snes, is_cycle = self._snes, self._is_cycle
        fall, self._norm = norm / self._norm if iteration else 1.0, norm or 1.0
        if iteration:
            self._count_waste()
        if iteration and self._is_kept and fall > _STALL and not (is_cycle and fall < 1):
            self.distrust()  # Its small update may hide an error, which the residual would show.
            has_ended = has_ended and self._excess(snes.getFunction()[0]) * step <= 1
        if not self.is_rough(goal):
            if not has_ended:
                self._prepare(self._usual_rtol, step, is_cycle)
            return has_ended
        error, needed = self._excess(snes.getFunction()[0]) * step, goal / self._norm
        if iteration:
            left = self._share_left(iteration, fall) if is_cycle else 1.0
            update = self._update if is_cycle else self._excess(snes.getSolutionUpdate())
            error, floor = min(error, update * left), 0.1 * min(left, fall) ** 1.5
            is_over = has_ended or (error <= 1 <= needed)
            if (is_over and self._has_balanced(1 / max(update, 1))) or has_ended:
                return True
        else:
            error, floor = min(error, self._update_per_norm * self._norm), 0.1 * self._first_share
        needed = min(1 / max(error, 1), needed / self._lead)
        # The curvature will leave about `floor` anyway.
        rtol = max(_MARGIN * needed, floor if floor > 10 * needed else 0, _TIGHTEST)
        if not has_ended:
            self._prepare(min(rtol, _LOOSEST), step, is_cycle)
        return has_ended

    def mend(self, update: PETSc.Vec) -> bool:
        """Take back what rough cycles have put into cells at rest; say whether that may be any."""
        if is_cycle := self._is_cycle:
            self._system.spare_idle_rows(self._snes.getFunction()[0], update)
        return is_cycle

    def distrust(self) -> None:
        """Have the next solve set its preconditioner up."""
        self._wasted = math.inf

    def _share_left(self, iteration: int, fall: float) -> float:
        """Return the error beside the last update, from how the updates before it have fallen."""
        last, self._update = self._update, self._excess(self._snes.getSolutionUpdate())
        if iteration == 1:
            self._update_per_norm = self._update * fall / self._norm
        elif self._update and last:
            self._lead = min(max(self._fall * last / self._update, 1), _MOST_LEAD)
            self._first_share = self._update / last if iteration == 2 else self._first_share
        self._fall = fall
        return min(max(2 * fall / self._lead, self._snes.ksp.rtol), 1)

    def _count_waste(self) -> None:
        ksp = self._snes.ksp
        digits = 1 - math.log10(min(max(ksp.rtol, 1e-16), 1))
        self._pace = min(self._pace, (ksp.its + 1) / digits)
        self._wasted += max(ksp.its - self._pace * digits, 0)

    def _prepare(self, rtol: float, step: float, is_cycle: bool) -> None:
        if self._usual_method:
            # FGMRES needs the fewest cycles, but would overlook algebraic rows that are small.
            for_cycles = "fgmres" if self._system.inertia is None else "gmres"
            self._snes.ksp.setType(for_cycles if is_cycle else self._usual_method)
        if self._sets_rtol:
            self._snes.ksp.setTolerances(rtol=rtol)
        self._is_kept = self._wasted < _WORTH_A_SET_UP[is_cycle] and self._snes.ksp.reason >= 0
        self._is_kept &= 1 / _OTHER_STEP[is_cycle] < step / self._step < _OTHER_STEP[is_cycle]
        if not self._is_kept:
            self._step, self._pace, self._wasted = step, math.inf, 0.0
        lag = libpetsc.PetscInt(-1 if self._is_kept else 1)
        libpetsc.call("SNESSetLagPreconditioner", self._snes, lag)

    def _has_balanced(self, most: float) -> bool:
        """Move each species so that its residual adds up to 0, unless that takes much.

        The move is shaped like the size of the last update, so cells at rest stay there, and is
        less than `most` times that. A total that the rates conserve is then exact.
        """
        snes, amounts = self._snes, self._system.amounts
        shape, residual = by_cell(snes.getSolutionUpdate(), "r").abs(), snes.getFunction()[0]
        both = by_cell(residual, "r"), shape
        own = torch.stack([(each if amounts is None else each * amounts).sum(0) for each in both])
        lost, moved = snes.comm.tompi4py().allreduce(own.cpu().numpy())
        moved = moved * self._system.shift
        if not (abs(lost) <= most * moved).all():
            return False
        shares = torch.from_numpy(-lost / np.where(moved > 0, moved, 1)).to(shape.device)
        by_cell(snes.getSolution(), "rw").addcmul_(shape, shares)
        return True
