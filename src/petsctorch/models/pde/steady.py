"""Find the state at which a model's rate is 0: by Newton's method, or else in pseudo-time.

Newton's answer counts only if the Jacobian there is regular. If it is singular, as between closed
walls, the steady states form a family, and the one that the guess would reach shares its conserved
totals. Backward Euler steps keep those, so they serve then too.
"""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from petsc4py import PETSc

from petsctorch.bridge.streams import one_stream
from petsctorch.grid.communicators import free_dropped_objects
from petsctorch.grid.grid import Grid
from petsctorch.models.pde.equations import Equations
from petsctorch.models.pde.steady_balance import Balance
from petsctorch.models.pde.steady_error import ROUNDING
from petsctorch.models.pde.steady_newton import Newton
from petsctorch.models.stepping.interrupts import interrupts_as_faults
from petsctorch.models.stepping.system import ENDINGS
from petsctorch.runtime.together import failing_together
from petsctorch.solvers import choice
from petsctorch.solvers.database import needs_entries, with_defaults
from petsctorch.solvers.leased_dm import dm_if_needed
from petsctorch.solvers.pc.block_ilu import BlockILU
from petsctorch.solvers.stencil_system import NotConvergedError

# A method that stops short of the bound goes on, with the sizes that it has found.
_MOST_RUNS = 20
_TUNING = re.compile("ksp_(rtol|type)|pc_type|snes_(ksp_ew|lag|mf)")
# A step need not be accurate in time. But what its linear solves leave is lost from the totals.
_STEP_RTOL, _STEP_LINEAR_RTOL, _STEP_ITERATIONS = 1e-2, 1e-9, 6
_MOST_TRIES, _GROWTH, _CUT = 1000, 10.0, 0.2
# Steps, beside the fastest time scale, that follow a blow-up; and those as good as Newton's.
_SHORTEST, _LONG, _MOST_LONG_STEPS = 1e-6, 1e10, 25
# Linear solves may fail this often while the residual falls by less than ten times.
_LINEAR_FAILURE, _MOST_LINEAR_FAILURES = PETSc.SNES.ConvergedReason.DIVERGED_LINEAR_SOLVE, 12
# A state that grows for ever ends with a residual like rounding, but still moves more than this.
_AT_REST = 1e-4


class SteadySolve:
    """One solve from the guess `state`, (cells, species), which is only read. All is collective.

    Attributes:
        steps, rejected_steps: Those in pseudo-time.
    """

    def __init__(self, snes: PETSc.SNES, balance: Balance, *, may_economise: bool) -> None:
        self._snes, self._balance, self._equations = snes, balance, balance.equations
        self._comm, self.steps, self.rejected_steps = snes.comm.tompi4py(), 0, 0
        self.newton = Newton(snes, balance, may_economise=may_economise)
        self._rtol = snes.getTolerances()[0]

    def run(self) -> torch.Tensor:
        """Return the steady state, or raise the same error on all ranks."""
        balance = self._balance
        if math.isnan(residual := balance.measure()):
            self._fail(FloatingPointError("the rate's Jacobian is not finite at the guess"))
        if residual > 0 and (first := self._by_newton()):
            balance.start_again()
            if second := self._in_pseudo_time():
                self._fail(
                    NotConvergedError(
                        f"no steady state was found: {first}, and in pseudo-time {second}. If "
                        "there is one, start nearer to it, by solve() or from other parameters"
                    )
                )
        return balance.state()

    def counts(self) -> tuple[int, int, int, int]:
        newton = self.newton
        return (
            self.steps,
            self.rejected_steps,
            newton.nonlinear_iterations,
            newton.linear_iterations + newton.bound.iterations,
        )

    def _by_newton(self) -> str:
        """Return why it failed, or nothing."""
        balance, newton = self._balance, self.newton
        for _ in range(_MOST_RUNS):
            balance.rescale()
            newton.bound.target = None
            # Not every method asks for a verdict.
            if (has_ended := self._has_run()) and newton.is_within_bound():
                return ""
            if newton.bound.target == 0:
                return "the Jacobian is singular, or too much for the linear solver"
            if not (has_ended or (newton.bound.target and newton.stop_economising())):
                return f"Newton's method ended with {newton.failure}"
            if math.isnan(balance.measure()):
                break
        return "Newton's method did not settle"

    def _in_pseudo_time(self) -> str:
        """Return why it failed, or nothing."""
        balance, snes = self._balance, self._snes
        self.newton.stop_economising()
        most = _STEP_ITERATIONS if self.newton.is_newton else None
        snes.setTolerances(rtol=_STEP_RTOL, atol=0, stol=0, max_it=most)
        snes.setUseEW(False)
        snes.ksp.setTolerances(rtol=min(snes.ksp.rtol, _STEP_LINEAR_RTOL), atol=0)
        step, shortest, change, long_steps = 0.0, 0.0, math.inf, 0
        failures, gained = 0, math.inf
        while True:
            if math.isnan(residual := balance.measure()):
                return "the Jacobian became infinite"
            if residual <= ROUNDING and change <= _AT_REST:
                return ""
            balance.rescale()
            rates = balance.prepare_steps()
            if not step:
                step = 1 / rates.max() if len(rates) else 1.0
                shortest = _SHORTEST * step * bool(len(rates))
            elif residual > ROUNDING:
                step *= _GROWTH ** (1 if snes.its <= 2 else 0.3 if snes.its <= 4 else 0)
            while not self._has_stepped(step):
                step *= _CUT
                if snes.reason == _LINEAR_FAILURE:
                    has_gained = residual < gained / 10
                    failures, gained = (1, residual) if has_gained else (failures + 1, gained)
                if failures > _MOST_LINEAR_FAILURES:
                    return (
                        "the state kept changing, as it does when more enters than can leave, in "
                        f"steps that the linear solver held to {step:.3g}"
                    )
                if step < shortest or self.steps + self.rejected_steps > _MOST_TRIES:
                    return f"the steps fell to {step:.3g}, ending with {self.newton.failure}"
            balance.last.axpy(-1.0, balance.v)
            change = balance.relative_size(balance.last)
            is_long = step * min(rates, default=math.inf) > _LONG
            if is_long and change <= self._rtol and residual <= math.sqrt(ROUNDING) * self._rtol:
                return ""
            long_steps += is_long
            if long_steps > _MOST_LONG_STEPS:
                return "the state changes for ever, as when more enters than can leave"
            if self.steps + self.rejected_steps > _MOST_TRIES:
                return f"the state still changes after {self.steps} steps"

    def _has_stepped(self, step: float) -> bool:
        balance = self._balance
        balance.begin_step(step)
        if is_taken := self._has_run():
            self.steps += 1
        else:
            balance.last.copy(balance.v)
            self.rejected_steps += 1
        return is_taken

    def _has_run(self) -> bool:
        self._equations.forget_fault()
        has_converged = self.newton.run()
        with failing_together(self._comm):
            if isinstance(self._equations.fault, ENDINGS):
                raise self._equations.fault
        return has_converged

    def _fail(self, error: ArithmeticError) -> None:
        """A fault in the user's function is the cause, unless it only overflowed on the way."""
        self._equations.fetch_fault()
        fault, self._equations.fault = self._equations.fault, None
        if isinstance(error, NotConvergedError) and isinstance(fault, FloatingPointError):
            error.add_note(f"(at the last try, {fault})")
            fault = None
        for cause in (fault, error):
            with failing_together(self._comm):
                if cause is not None:
                    cause.add_note("(the state is as it was)")
                    raise cause


@contextlib.contextmanager
def steady_solve(
    equations: Equations,
    grid: Grid,
    state: torch.Tensor,
    time: float,
    prefix: str,
    *defaults: Mapping[str, Any],
) -> Iterator[SteadySolve]:
    """Yield a solve that has read its options; then destroy all. Collective.

    The database overrides the `defaults`, and each of those the later ones.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(free_dropped_objects, grid.comm)
        stack.enter_context(one_stream(equations.device))
        stack.enter_context(interrupts_as_faults(equations))
        stack.callback(equations.destroy)
        for options in defaults:
            stack.enter_context(with_defaults(prefix, options))
        given = PETSc.Options(prefix).getAll()
        # Some of PETSc's searches would take a small residual for a solution.
        stack.enter_context(with_defaults(prefix, {"snes_linesearch_atol": 0}))
        stack.enter_context(with_defaults(prefix, _solver_defaults(prefix)))
        dmda = stack.enter_context(dm_if_needed(grid, state.shape[1], prefix, equations.device))
        matrix = equations.new_jacobian(assembled=needs_entries(prefix))
        balance = Balance(equations, state, time, matrix)
        stack.callback(balance.destroy)
        snes = PETSc.SNES().create(grid.comm)
        stack.callback(snes.destroy)
        snes.setOptionsPrefix(prefix or None)
        if dmda is not None:
            snes.setDM(dmda)
        solve = SteadySolve(snes, balance, may_economise=not any(map(_TUNING.match, given)))
        stack.callback(solve.newton.destroy)
        yield solve


def _solver_defaults(prefix: str) -> dict[str, Any]:
    database = PETSc.Options(prefix)
    if database.hasName("snes_mf"):
        return {"pc_type": "none"}  # There is no matrix to factor.
    # BiCGStab breaks down on a right-hand side that lies in boundary rows alone.
    defaults: dict[str, Any] = choice.defaults(prefix, "gmres", BlockILU) | {"ksp_type": "gmres"}
    if database.getString("ksp_type", "gmres") == "gmres":
        defaults["ksp_gmres_restart"] = 100  # It takes the memory only as it needs it.
    if not database.hasName("pc_type") and not database.hasName("pc_python_type"):
        defaults["ksp_max_it"] = 1000  # A singular matrix takes all that it is given.
    return defaults
