"""The two ways to a steady state: Newton's method, and steps in pseudo-time.

Newton's answer counts only if the Jacobian there is regular. If it is singular, as between closed
walls, the steady states form a family, and the one that the guess would reach shares its conserved
totals. Backward Euler steps keep those, so they serve then too.
"""

import math

from petsc4py import PETSc

from petsctorch.models.pde.steady_balance import Balance
from petsctorch.models.pde.steady_error import ROUNDING
from petsctorch.models.pde.steady_haste import Haste
from petsctorch.models.pde.steady_newton import Newton
from petsctorch.models.stepping.system import ENDINGS
from petsctorch.runtime.together import failing_together
from petsctorch.solvers.database import reason_name

# A method that stops short of the bound goes on, with the sizes that it has found.
_MOST_RUNS = 20
# A step need not be accurate in time. But what its linear solves leave is lost from the totals.
_STEP_RTOL, _STEP_LINEAR_RTOL, _STEP_ITERATIONS = 1e-2, 1e-9, 6
_MOST_TRIES, _GROWTH, _CUT = 1000, 10.0, 0.2
# Steps, beside the fastest time scale, that follow a blow-up; and those as good as Newton's.
_SHORTEST, _LONG, _MOST_LONG_STEPS = 1e-6, 1e10, 25
# Linear solves may fail this often while the residual falls by less than ten times.
_LINEAR_FAILURE, _MOST_LINEAR_FAILURES = PETSc.SNES.ConvergedReason.DIVERGED_LINEAR_SOLVE, 12
# A state that grows for ever ends with a residual like rounding, but still moves more than this.
_AT_REST = 1e-4
_SINGULAR = "the Jacobian is singular, or too much for the linear solver"


class Hasty:
    """Takes `balance` towards rest by `Haste`. All is collective.

    Attributes:
        has_strayed: Whether it failed where a line search may help.
    """

    def __init__(self, snes: PETSc.SNES, balance: Balance) -> None:
        self._snes, self._balance, self._haste = snes, balance, Haste(snes, balance)
        self.has_strayed = False

    def counts(self) -> tuple[int, int, int, int]:
        return 0, 0, self._haste.nonlinear_iterations, self._haste.linear_iterations

    def run(self) -> str:
        """Return why it failed, or nothing."""
        snes, reasons = self._snes, PETSc.SNES.ConvergedReason
        snes.solve(None, self._balance.v)
        _raise_any_ending(snes, self._balance)
        self.has_strayed = snes.reason == reasons.DIVERGED_LINE_SEARCH
        if snes.reason == _LINEAR_FAILURE:
            linear = reason_name(PETSc.KSP.ConvergedReason, snes.ksp.reason)
            return f"Newton's method ended with DIVERGED_LINEAR_SOLVE, {linear}"
        return "" if snes.reason > 0 else _SINGULAR


class Attempt:
    """Takes `balance` towards rest with one linear solver. All is collective.

    Attributes:
        steps, rejected_steps: Those in pseudo-time.
        is_held_back: Whether a linear solve in such a step has failed.
    """

    def __init__(self, snes: PETSc.SNES, balance: Balance, *, may_economise: bool) -> None:
        self._snes, self._balance, self._equations = snes, balance, balance.equations
        self.steps = self.rejected_steps = 0
        self.newton = Newton(snes, balance, may_economise=may_economise)
        self._rtol, self.is_held_back = snes.getTolerances()[0], False

    def counts(self) -> tuple[int, int, int, int]:
        newton = self.newton
        return (
            self.steps,
            self.rejected_steps,
            newton.nonlinear_iterations,
            newton.linear_iterations + newton.bound.iterations,
        )

    def by_newton(self) -> str:
        """Return why it failed, or nothing."""
        balance, newton = self._balance, self.newton
        for _ in range(_MOST_RUNS):
            balance.rescale()
            newton.bound.target = None
            # Not every method asks for a verdict.
            if (has_ended := self._has_run()) and newton.is_within_bound():
                return ""
            if newton.bound.target == 0:
                return _SINGULAR
            if not (has_ended or (newton.bound.target and newton.stop_economising())):
                return f"Newton's method ended with {newton.failure}"
            if math.isnan(balance.measure()):
                break
        return "Newton's method did not settle"

    def in_pseudo_time(self) -> str:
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
                    self.is_held_back, has_gained = True, residual < gained / 10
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
        _raise_any_ending(self._snes, self._balance)
        return has_converged


def _raise_any_ending(snes: PETSc.SNES, balance: Balance) -> None:
    with failing_together(snes.comm.tompi4py()):
        if isinstance(balance.equations.fault, ENDINGS):
            raise balance.equations.fault
