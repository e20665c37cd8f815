"""A TS that takes the adjoint of one recorded step at a time, by PETSc's TSAdjoint."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from petsc4py import PETSc
from torch import Tensor

from petsctorch.models.gradients.by_inputs import ByInputs, Transposed
from petsctorch.models.gradients.method import Method
from petsctorch.models.gradients.problem import Problem
from petsctorch.models.gradients.tape import Step
from petsctorch.models.pde.algebraic import INSTANT
from petsctorch.models.stepping.depletion import Depletion
from petsctorch.models.stepping.newton import Newton
from petsctorch.models.stepping.system import by_cell
from petsctorch.runtime import libpetsc
from petsctorch.runtime.together import failing_together
from petsctorch.solvers.database import needs_entries, reason_name
from petsctorch.solvers.leased_dm import dm_if_needed
from petsctorch.solvers.refusals import abandoned_on_error
from petsctorch.solvers.stencil_system import NotConvergedError

_ROUNDING, _NEWTONS_RTOL, _MOST_ITERATIONS = 1e-14, 1e-6, 1000
# The lag for which SNES sets a preconditioner up at the next Jacobian, and then no more.
_ONCE = -2


class SteppingBack:
    """All is collective. Vecs are in the units of the step last entered. The `stack` frees it.

    Args:
        rtol, stage_rtol: That of the steps, and of Newton's method in their stages.
        is_hasty: Solve by BiCGStab, with one preconditioner for all of a step, and not by GMRES.
        error: What a transposed solve may leave, beside the whole adjoint.

    Attributes:
        adjoint, by_inputs: The gradients by the state and, as `products` has them, by the rest.
        v, stages: Where a step's start, or its stages, must be before `replay` or `retreat`.
    """

    def __init__(
        self,
        problem: Problem,
        method: Method,
        stack: contextlib.ExitStack,
        rtol: float,
        stage_rtol: float,
        error: float,
        *,
        is_hasty: bool,
    ) -> None:
        self._comm, self._stack, self._method, self._error = problem.comm, stack, method, error
        self._is_hasty = is_hasty
        self._is_split = problem.model._imex and problem.terms.reaction is not None
        self.equations = equations = problem.equations(imex=self._is_split)
        stack.callback(vars(self).clear)  # This ends the cycles through its callbacks.
        stack.callback(equations.destroy)
        prefix, species = problem.model._prefix, len(equations.units)
        dmda = stack.enter_context(dm_if_needed(problem.grid, species, prefix, equations.device))
        self._ts = ts = self.own(PETSc.TS().create(self._comm))
        method.apply_to(ts)
        ts.setOptionsPrefix(f"{prefix}adjoint_")
        if dmda is not None:
            ts.setDM(dmda)
        self.v, self.adjoint = self.own(equations.new_vec()), self.own(equations.new_vec())
        self.adjoint.zeroEntries()
        both = problem.discretised + problem.reaction
        self.products = ByInputs(
            equations, problem.discretised if self._is_split else both, among=both
        )
        self._explicit = ByInputs(equations, problem.reaction * self._is_split, among=both)
        self.by_inputs = self.own(self.products.new_vec(self.v))
        self._is_replaying = self._forgives_start = False
        self._multipliers: Tensor | None = None
        self._blocks, self._rates_left = equations.units.new_empty(0), math.inf
        if method.is_explicit:
            self._attach_explicitly(bool(both))
        else:
            self._attach_implicitly(bool(both), needs_entries(prefix))
            self._set_solver(prefix, rtol, stage_rtol)
        assert equations.jacobian is not None
        equations.jacobian.hold(None)
        libpetsc.set_fixed_steps(ts)
        ts.setSolution(self.v)
        ts.setMaxTime(1e300)
        ts.setExactFinalTime(PETSc.TS.ExactFinalTime.STEPOVER)
        ts.setErrorIfStepFails(False)
        ts.setMaxStepRejections(0)
        ts.setSaveTrajectory()  # TSAdjoint wants one, and never reads it.
        ts.setCostGradients([self.adjoint], [self.by_inputs] if both else None)
        ts.setUp()
        self.stages = [self.own(vec) for vec in method.stages(ts)]

    def own(self, thing: Any) -> Any:
        self._stack.callback(thing.destroy)
        return thing

    def enter(self, step: Step, *, forgives_start: bool = False) -> None:
        """Take a step's units and clock. No slope at its start matters if it `forgives_start`."""
        equations, self._step, self._forgives_start = self.equations, step, forgives_start
        units = torch.from_numpy(step.units).to(equations.device)
        if not units.equal(equations.units):
            by_cell(self.adjoint, "rw").mul_(units / equations.units)
            equations.units = units
        equations.time_at = step.time_at

    def replay(self, clock: float, length: float, *, to_the_end: bool = False) -> None:
        """Take a step from `v`, which leaves its stages, and `to_the_end` its result in `v`."""
        ts, self._is_replaying = self._ts, True
        if self._method.is_explicit:
            self._rates_left = math.inf if to_the_end else self._rates_in_stages
        else:
            self._newton.begin_step(self._step.atol, has_empty_cells=True)
            self._set_tolerances(_NEWTONS_RTOL, 0.0)
        self._lag_preconditioner(1)
        ts.restartStep()
        self._set_clock(clock, length)
        ts.step()
        self._is_replaying = self.equations.solves_for_slope = False
        self._check(f"the step from t = {self._step.time_at(clock):g} failed when it was repeated")

    def retreat(self, clock: float, length: float) -> None:
        """Take the gradients from the end of a step, or of a part of one, to its start."""
        self._length, self._size = length, self.adjoint.norm()
        self._set_clock(clock + length, -length)
        self._lag_preconditioner(_ONCE if self._is_hasty else 1)
        with abandoned_on_error(self._ts):
            self._ts.adjointStep()
        self._check(f"a transposed solve failed at t = {self._step.time_at(clock):g}")

    def settle(self, clock: float, v: PETSc.Vec, span: float) -> None:
        """Pass the gradient by the algebraic unknowns in `v` on to what determines them."""
        equations, inertia, time = self.equations, self.equations.inertia, self._step.time_at(clock)
        assert inertia is not None and equations.jacobian is not None
        weights, solution, part = equations.weights, self.v.duplicate(), self.by_inputs.duplicate()
        equations.weights = (weights * span).where(inertia == 0, INSTANT)
        equations.fill_jacobian(time, v, 1 / INSTANT)
        self._is_replaying = True  # This solve is none of a stage.
        self._set_tolerances(max(self._error, _ROUNDING), 0.0)
        self._ksp.setOperators(equations.jacobian.matrix)
        libpetsc.call("KSPSetReusePreconditioner", self._ksp, 0)
        self._ksp.solveTranspose(self.adjoint, solution)
        self._is_replaying = self.products.forgives = False
        self.products.move_to(time, v)
        self.products.write(by_cell(solution, "r") * equations.weights, 1.0, part)
        self.by_inputs.axpy(1.0, part)
        torch.mul(by_cell(solution, "r"), inertia, out=by_cell(self.adjoint, "w"))
        equations.weights = weights
        solution.destroy()
        part.destroy()
        self._ts.setConvergedReason(min(self._ksp.getConvergedReason(), 0))
        self._check(f"the transposed algebraic equations could not be solved at t = {time:g}")

    def _lag_preconditioner(self, lag: int) -> None:
        if not self._method.is_explicit:
            libpetsc.call("SNESSetLagPreconditioner", self._ts.getSNES(), libpetsc.PetscInt(lag))

    def _set_clock(self, clock: float, length: float) -> None:
        self._ts.setStepNumber(1)
        self._ts.setTime(clock)
        self._ts.setTimeStep(length)
        self._ts.setConvergedReason(0)

    def _check(self, failure: str) -> None:
        self.equations.fetch_fault()
        fault, self.equations.fault = self.equations.fault, None
        with failing_together(self._comm):
            if fault is not None:
                raise fault
        if self._ts.getConvergedReason() < 0:
            if not self._method.is_explicit:
                reason = reason_name(PETSc.KSP.ConvergedReason, self._failure)
                failure += f" ({reason}, in {self._ksp.getType()})" * (self._failure < 0)
            with failing_together(self._comm):
                raise NotConvergedError(f"there is no gradient: {failure}")

    def _matrix(self, apply: Callable[..., None] | None, columns: PETSc.Vec) -> PETSc.Mat:
        return self.own(Transposed(apply).matrix(self.v, columns))

    def _attach_explicitly(self, has_inputs: bool) -> None:
        ts, equations = self._ts, self.equations
        a, b = libpetsc.rk_tableau(ts)
        # No stage uses the last one's rate, and the adjoint skips a stage that is the result.
        self._rates_in_stages = len(b) - 1 - bool((a[-1] == b).all())
        negative = equations.new_jacobian(assembled=False)

        def rates(_: PETSc.TS, clock: float, v: PETSc.Vec, out: PETSc.Vec) -> None:
            self._rates_left -= 1
            if self._rates_left >= 0:
                equations.rates(equations.time_at(clock), v, out)
            else:
                out.zeroEntries()

        def fill(_: PETSc.TS, clock: float, v: PETSc.Vec, *mats: PETSc.Mat) -> None:
            equations.fill_jacobian(equations.time_at(clock), v, 0.0)

        def apply(x: PETSc.Vec, y: PETSc.Vec) -> None:
            negative.multTranspose(x, y)
            y.scale(-1.0)

        ts.setRHSFunction(rates)
        ts.setRHSJacobian(fill, matrix := self._matrix(apply, self.v), matrix)
        if has_inputs:
            self._attach_explicit_inputs(self.products)

    def _attach_explicit_inputs(self, products: ByInputs | None) -> None:
        def apply(x: PETSc.Vec, y: PETSc.Vec) -> None:
            assert products is not None
            products.write(by_cell(x, "r"), 1.0, y)

        matrix = self._matrix(apply if products else None, self.by_inputs)
        self._ts.setRHSJacobianP(lambda _, clock, v, __: self._move(products, clock, v), matrix)

    def _attach_implicitly(self, has_inputs: bool, assembled: bool) -> None:
        ts, equations = self._ts, self.equations
        equations.attach_implicitly(ts, assembled=assembled, matrix_free=False)
        assert equations.jacobian is not None
        ts.setIJacobian(self._fill_jacobian, equations.jacobian.matrix, equations.jacobian.matrix)
        if has_inputs:
            ts.setIJacobianP(
                lambda _, clock, v, *rest: self._move(self.products, clock, v),
                self._matrix(self._apply_by_inputs, self.by_inputs),
            )
        if self._method.is_additive:  # Its adjoint applies the explicit part, even if that is 0.
            if self._method.kind == "arkimex":  # dirk would add this matrix to the other.
                matrix = self._matrix(self._apply_blocks if self._is_split else None, self.v)
                ts.setRHSJacobian(self._fill_blocks, matrix, matrix)
            if has_inputs:
                self._attach_explicit_inputs(self._explicit if self._is_split else None)

    def _set_solver(self, prefix: str, rtol: float, stage_rtol: float) -> None:
        """The model's -ksp_ options may leave errors to Newton's method, which has no part here."""
        ts, equations = self._ts, self.equations
        snes = ts.getSNES()
        self._ksp = ksp = snes.getKSP()
        ksp.getPC().setOptionsPrefix(prefix or None)
        ksp.setType("fbcgs" if self._is_hasty else "fgmres")
        ksp.setGMRESRestart(100)
        ksp.setTolerances(divtol=1e30, max_it=_MOST_ITERATIONS)
        snes.setTolerances(rtol=stage_rtol, stol=min(stage_rtol, 1e-8))
        snes.setFromOptions()
        self._is_set = PETSc.Options(f"{prefix}adjoint_").hasName("ksp_rtol")
        self._failure = 0
        ksp.setPostSolve(self._after_solve)
        depletion = Depletion(equations, self._comm, self.v)
        self._newton = Newton(ts, equations, depletion, rtol, self.v.size, is_adaptive=False)

    def _set_tolerances(self, rtol: float, atol: float) -> None:
        if not self._is_set:
            self._ksp.setTolerances(rtol=rtol, atol=atol)

    def _fill_jacobian(
        self, ts: PETSc.TS, clock: float, v: PETSc.Vec, v_dot: PETSc.Vec, shift: float, *mats: Any
    ) -> None:
        if self._is_replaying:
            self.equations._update_jacobian(ts, clock, v, v_dot, shift, *mats)
            return
        self.equations.fill_jacobian(self.equations.time_at(clock), v, shift)
        # A residual over the shift bounds the error, as long as the rate damps.
        scale = self._size * (abs(shift) if self._method.is_additive else 1 / self._length)
        self._set_tolerances(_ROUNDING, self._error * scale if math.isfinite(scale) else 0.0)

    def _after_solve(self, ksp: PETSc.KSP, _: PETSc.Vec, x: PETSc.Vec) -> None:
        """The additive adjoint knows no mass matrix, and is right if it sees no algebraic part."""
        self._failure = min(self._failure, ksp.getConvergedReason())
        inertia = self.equations.inertia
        if inertia is not None and self._method.is_additive and not self._is_replaying:
            self._multipliers = by_cell(x, "r") * (1 - inertia)
            by_cell(x, "rw").mul_(inertia)

    def _move(self, products: ByInputs | None, clock: float, v: PETSc.Vec) -> None:
        if products is not None:
            self._multipliers = None
            products.forgives = self._forgives_start and clock <= 1e-12 * self._length
            products.move_to(self.equations.time_at(clock), v)

    def _apply_by_inputs(self, x: PETSc.Vec, y: PETSc.Vec) -> None:
        w: Tensor = by_cell(x, "r")
        if self.equations.inertia is not None:
            w = (w if self._multipliers is None else w + self._multipliers) * self.equations.weights
        self.products.write(w, -1.0, y)

    def _fill_blocks(self, _: PETSc.TS, clock: float, v: PETSc.Vec, *mats: PETSc.Mat) -> None:
        if self._is_split:
            self._blocks = self.equations.explicit_blocks(self.equations.time_at(clock), v)

    def _apply_blocks(self, x: PETSc.Vec, y: PETSc.Vec) -> None:
        torch.sum(self._blocks * by_cell(x, "r")[..., None], dim=1, out=by_cell(y, "w")).neg_()
