"""The default preconditioner of a stencil matrix: whichever of ours should be fastest."""

import math
from typing import Any

from petsc4py import PETSc

from petsctorch.solvers.mat.stencil.product import stencil_of
from petsctorch.solvers.pc.base import Preconditioner
from petsctorch.solvers.pc.block_jacobi import BlockJacobi
from petsctorch.solvers.pc.costs import Candidate, Cost, costs
from petsctorch.solvers.pc.multigrid.preconditioner import Multigrid
from petsctorch.solvers.survey import surveyed

# A survey takes about a millisecond. It is repeated after so much work, or such a change in it.
_BETWEEN_SURVEYS_NS, _DRIFT = 50e6, 1.6
# What another preconditioner must promise, beside the present one's cost.
_WORTH_A_CHANGE = 0.8
# A solve that failed counts as so many times longer.
_FAILURE = 10
_FOR_ANY_PRECONDITIONER = ("bcgs", "fbcgs", "gmres", "fgmres", "gcr", "tfqmr", "lgmres", "bcgsl")
_LAST_RESORT, _MULTIGRID = Candidate(BlockJacobi), Candidate(Multigrid)
# Multigrid that needs more iterations does not suit the matrix, and would take minutes to fail.
_MOST_CYCLES = 200


class Automatic:
    """The context of a Python PC, which passes each call on to the one that it has chosen.

    It chooses again as the matrix changes, and corrects its predictions by the iterations that it
    has seen. All ranks choose alike.

    Attributes:
        is_symmetric: What the owner has found, if it has looked.
    """

    def __init__(self) -> None:
        self.is_symmetric: bool | None = None
        self._chosen: Candidate | None = None
        self._inner: Preconditioner = BlockJacobi()
        self._costs: dict[Candidate, Cost] = {}
        self._stiffness: tuple[float, ...] = ()
        # Applies seen over those predicted.
        self._surprises: dict[Candidate | None, float] = {}
        self._applies = self._solves = 0.0  # since the last set-up
        self._usual_applies: float | None = None  # in a solve, just after the last survey
        self._spent, self._most_iterations = 0.0, 0

    def setUp(self, pc: PETSc.PC) -> None:
        if self._is_survey_due():
            self._choose(pc)
        self._applies = self._solves = 0
        self._inner.setUp(pc)
        if self._inner.has_failed and self._chosen not in (None, _LAST_RESORT):
            failed = self._chosen
            self._take(pc, _LAST_RESORT)
            self._inner.setUp(pc)
            if not self._inner.has_failed:
                self._surprises[failed] = _FAILURE * self._surprises.get(failed, 1)
            self._spent, self._usual_applies = math.inf, None

    def _is_survey_due(self) -> bool:
        if self._chosen is None or not self._solves:
            return self._chosen is None or self._spent > _BETWEEN_SURVEYS_NS
        cost, applies = self._costs[self._chosen], self._applies / self._solves
        if self._usual_applies is None:
            self._usual_applies, surprise = applies, applies / cost.applies
            before = self._surprises.get(self._chosen, surprise)
            self._surprises[self._chosen] = math.sqrt(before * surprise)
        self._spent += cost.set_up + self._applies * cost.apply
        return self._spent > _BETWEEN_SURVEYS_NS or applies > _DRIFT * self._usual_applies + 2

    def _choose(self, pc: PETSc.PC) -> None:
        mat, database = pc.getOperators()[1], PETSc.Options(pc.getOptionsPrefix())
        stencil = stencil_of(mat)
        if stencil is None:
            raise TypeError(f"a solver is chosen for a stencil matrix, not for {mat.getType()}")
        survey = surveyed(stencil, pc.comm.tompi4py())
        self._stiffness, self._spent, self._usual_applies = survey.stiffness, 0.0, None
        self._costs = costs(
            stencil,
            survey,
            database.getReal("ksp_rtol", 1e-5),
            must_be_symmetric=database.getString("ksp_type", "gmres")
            not in _FOR_ANY_PRECONDITIONER,
            is_symmetric=bool(self.is_symmetric),
            is_singular=bool(mat.getNullSpace()),
        )
        best = min(self._costs, key=self._total)
        if self._chosen not in self._costs or self._total(best) < _WORTH_A_CHANGE * self._total(
            self._chosen
        ):
            self._take(pc, best)

    def _total(self, candidate: Candidate) -> float:
        cost = self._costs[candidate]
        # A smooth right-hand side, or a loose tolerance, spares the others iterations too.
        surprise = self._surprises.get(candidate, min([1, *self._surprises.values()]))
        solving = max(self._solves, 1) * max(surprise * cost.applies, 2) * cost.apply
        # Whoever has solved before will solve many times more.
        return cost.set_up + solving + (0 if self._surprises else cost.building)

    def _take(self, pc: PETSc.PC, candidate: Candidate) -> None:
        self.destroy(pc)
        self._chosen, self._inner = candidate, candidate.kind(**dict(candidate.settings))
        self._inner.setFromOptions(pc)

    def _ready(self, pc: PETSc.PC) -> Preconditioner:
        # A second setFromOptions() replaces the context, and PETSc does not set the new one up.
        if self._chosen is None:
            self.setUp(pc)
        self._applies += 1
        return self._inner

    def apply(self, pc: PETSc.PC, x: PETSc.Vec, y: PETSc.Vec) -> None:
        self._ready(pc).apply(pc, x, y)

    def applyTranspose(self, pc: PETSc.PC, x: PETSc.Vec, y: PETSc.Vec) -> None:
        self._ready(pc).applyTranspose(pc, x, y)

    def preSolve(self, pc: PETSc.PC, ksp: PETSc.KSP, *others: Any) -> None:
        self._most_iterations = ksp.max_it
        is_trusted = self._chosen == _MULTIGRID and self._surprises.get(_MULTIGRID, 1) < _FAILURE
        if is_trusted and not PETSc.Options(pc.getOptionsPrefix()).hasName("ksp_max_it"):
            ksp.max_it = min(ksp.max_it, _MOST_CYCLES)
        self._inner.preSolve(pc, ksp, *others)

    def postSolve(self, pc: PETSc.PC, ksp: PETSc.KSP, *others: Any) -> None:
        ksp.max_it = self._most_iterations
        reasons, reason = PETSc.KSP.ConvergedReason, ksp.getConvergedReason()
        if reason < 0 and reason != reasons.DIVERGED_NANORINF and not self._inner.has_failed:
            self._applies *= _FAILURE
            self._surprises.pop(self._chosen, None)
            self._usual_applies, self._spent = None, math.inf
        self._solves += 1
        self._inner.postSolve(pc, ksp, *others)

    def reset(self, pc: PETSc.PC) -> None:
        self._inner.reset(pc)

    def destroy(self, pc: PETSc.PC) -> None:
        self._inner.destroy(pc)

    def view(self, pc: PETSc.PC, viewer: PETSc.Viewer) -> None:
        if viewer.getType() != PETSc.Viewer.Type.ASCII or self._chosen is None:
            return
        along = ", ".join(
            f"{s:.3g} along {a}" for s, a in zip(self._stiffness, "xyz", strict=False)
        )
        own = self._total(self._chosen)
        lines = [f"chose {self._chosen}, for a stiffness of {along}"]
        lines += (
            f"  {other} should take {self._total(other) / own:.2g} times as long"
            for other in sorted(self._costs, key=self._total)
            if other != self._chosen
        )
        if self.is_symmetric is not None:
            verdict = "symmetric, which suits cg" if self.is_symmetric else "not symmetric"
            lines.append(f"the matrix is {verdict}")
        for line in lines:
            viewer.printfASCII(f"  {line}\n")
        self._inner.view(pc, viewer)

    def __str__(self) -> str:
        return f"petsctorch.{type(self._inner).__name__}"
