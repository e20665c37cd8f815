"""Run a TS to its end, keep each good step, and turn any failure into one error on all ranks."""

import contextlib
import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from types import FrameType
from typing import Any, Protocol

import numpy as np
import torch
from petsc4py import PETSc

from petsctorch.grid.field import Field
from petsctorch.models.stepping.interrupts import interrupts_as_faults
from petsctorch.models.stepping.monitors import Monitors
from petsctorch.models.stepping.stepper import REJECTIONS_IN_A_TRY, Stepper
from petsctorch.models.stepping.system import ENDINGS, System
from petsctorch.models.stepping.time_stepper import EXPLICIT_METHODS
from petsctorch.models.stepping.tolerances import Tolerances
from petsctorch.runtime.together import failing_together, lowest_rank, require_same
from petsctorch.solvers.pc.base import breakdowns_kept

_Reason = PETSc.TS.ConvergedReason
# The steps are fitted to the end here, so PETSc's own end is out of the way.
_NEVER = 1e300


@dataclass(frozen=True)
class Request:
    """The checked arguments of a solve, which the options database may still override."""

    end_time: float
    dt: float | None
    rtol: float
    atol: tuple[float, ...] | None
    max_step: float
    switch_times: tuple[float, ...]


class _Model(Protocol):
    state: Field
    time: float
    step_size: float | None

    def _adopt_changes(self, system: Any) -> None:
        """Check what `on_step` has left, and hand `system` the parameters. Collective."""


class March:
    """One solve of `model` by `ts`, which reads its options here. Collective."""

    def __init__(self, model: _Model, ts: PETSc.TS, system: System, request: Request) -> None:
        self._model, self._ts, self._system = model, ts, system
        self._comm, self.steps = model.state.grid.comm, 0
        database = PETSc.Options(ts.getOptionsPrefix())
        ts.setTime(model.time)
        ts.setMaxTime(_NEVER)
        ts.setTimeStep(request.dt or _NEVER)
        ts.setTolerances(request.rtol)
        ts.setMaxStepRejections(REJECTIONS_IN_A_TRY)
        ts.setFromOptions()
        ts.setErrorIfStepFails(False)

        self._start = Fraction(ts.getTime())
        end = request.end_time if ts.getMaxTime() == _NEVER else ts.getMaxTime()
        self._end = max(Fraction(end), self._start)
        ts.setMaxTime(_NEVER)
        self._first_step = None if ts.getTimeStep() == _NEVER else ts.getTimeStep()
        self._ending = database.getString("ts_exact_final_time").lower()
        self._most_steps = min(ts.getMaxSteps(), database.getInt("ts_run_steps", ts.getMaxSteps()))
        switch_times = request.switch_times
        if database.hasName("ts_eval_times") or database.hasName("ts_time_span"):
            switch_times += tuple(ts.getEvaluationTimes().tolist())
            ts.setExactFinalTime(PETSc.TS.ExactFinalTime.STEPOVER)
        rtol, atol = ts.getTolerances()
        given = (atol,) if database.hasName("ts_atol") else request.atol
        self.stepper = Stepper(
            ts,
            system,
            Tolerances(rtol, None if given is None else np.array(given), model.state.dof),
            (self._start, self._end),
            min(request.max_step, database.getReal("ts_adapt_dt_max")),
            switch_times,
            may_overshoot=self._ending != "matchstep",
            is_explicit=ts.getType() in EXPLICIT_METHODS,
            retries=not any(map(database.hasName, ("ts_max_reject", "ts_max_step_rejections"))),
        )

    def run(self, monitors: Monitors, on_step: Callable[[Any], object] | None) -> None:
        """Copy each accepted step into the model."""
        system, failure = self._system, None
        try:
            with interrupts_as_faults(system):
                self._run(monitors, on_step)
        except (Exception, *ENDINGS) as error:
            failure = _unwrapped(error)
            if isinstance(failure, PETSc.Error):
                raise
        finally:
            self.stepper.destroy()
        if failure is not None:
            system.fetch_fault()
        # A fault in the user's function is the cause; the stepper's failure is only its effect.
        fault, system.fault = system.fault, None
        ending = next((cause for cause in (fault, failure) if isinstance(cause, ENDINGS)), None)
        causes = [ending, fault, failure] if failure is not None else [ending]
        del fault, failure, ending
        for cause in causes:
            _release_frames(cause)
        for cause in causes:
            with failing_together(self._comm):
                if cause is not None:
                    cause.add_note(f"(the last good state, at t = {self._model.time:g}, is kept)")
                    raise cause

    def _run(self, monitors: Monitors, on_step: Callable[[Any], object] | None) -> None:
        model, stepper = self._model, self.stepper
        is_watched = lowest_rank(self._comm, on_step is not None) is not None
        model.time = float(self._start)
        stepper.load(self._values(), self._start)
        if self._system.inertia is not None:
            stepper.store(self._values())
        stepper.proposal = self._first_step or math.nan
        wants_stop = False
        while not (reason := self._reason(wants_stop)):
            if math.isnan(stepper.proposal):
                stepper.choose_first_step()
            self._show(monitors, 0)
            self._step()
            if stepper.now > self._end and self._ending == "interpolate":
                stepper.interpolate(self._end)
            self.steps += 1
            stepper.store(self._values())
            model.time, model.step_size = float(stepper.now), stepper.proposal
            if is_watched:
                wants_stop = self._call(on_step)
        self._show(monitors, reason)

    def _step(self) -> None:
        """A preconditioner may break down in each try, which matters only if no try succeeds."""
        with breakdowns_kept() as breakdowns:
            try:
                self.stepper.step()
            except Exception as error:
                if breakdowns:
                    error.add_note(breakdowns[-1])
                raise

    def _reason(self, wants_stop: bool) -> int:
        if wants_stop:
            return _Reason.CONVERGED_USER
        if self.stepper.now >= self._end:
            return _Reason.CONVERGED_TIME
        return _Reason.CONVERGED_ITS if 0 <= self._most_steps <= self.steps else 0

    def _show(self, monitors: Monitors, reason: int) -> None:
        model, proposal = self._model, self.stepper.proposal
        step_size = 0.0 if math.isnan(proposal) else proposal
        monitors.show(self.steps, model.time, step_size, model.state, reason)

    def _call(self, on_step: Callable[[Any], object] | None) -> bool:
        """Run `on_step`, go on from whatever it changed, and say whether to stop."""
        model, stepper, comm = self._model, self.stepper, self._comm
        before = model.time, model.step_size
        rates = stepper.rates() if stepper.relies_on_past_rates else None
        with failing_together(comm):
            wants_stop = on_step is not None and _is_true(on_step(model))
        model._adopt_changes(self._system)
        if rates is None:
            self._ts.restartStep()  # Or a method might reuse its last slope.
        # The rates show a change in anything that they depend on, a boundary's closure too.
        is_same = rates is None or stepper.rates().allclose(rates, rtol=0, atol=0, equal_nan=True)
        is_same &= stepper.holds(self._values()) and before == (model.time, model.step_size)
        if lowest_rank(comm, wants_stop or not is_same) is None:
            return False
        if lowest_rank(comm, wants_stop) is not None:
            return True
        require_same(comm, "on_step", time=model.time, step_size=model.step_size)
        stepper.load(
            self._values(), stepper.now if model.time == before[0] else Fraction(model.time)
        )
        stepper.proposal = model.step_size or math.nan
        return False

    def _values(self) -> torch.Tensor:
        return torch.as_tensor(self._model.state.array)


def _is_true(result: Any) -> bool:
    """Take NumPy's and torch's True too, but not whatever else a logging call may return."""
    return (result.item() if getattr(result, "ndim", None) == 0 else result) is True


def _unwrapped(error: BaseException) -> BaseException:
    """Return the interrupt, if that is what PETSc reports as an error in a callback."""
    inner = error.__cause__ or error.__context__ if isinstance(error, PETSc.Error) else None
    return inner if isinstance(inner, ENDINGS) else error


def _release_frames(error: BaseException | None) -> None:
    """Empty our own frames in an error, and keep the user's for a debugger.

    They hold the TS and its Vecs, perhaps on one rank alone, and PETSc frees only what all have
    let go of together.
    """
    frames = [frame for frame, _ in traceback.walk_tb(getattr(error, "__traceback__", None))]
    caller: FrameType | None = frames[0].f_back if frames else None
    while caller is not None and frames[-1].f_code is not March.run.__code__:
        frames.append(caller)
        caller = caller.f_back
    for frame in frames:
        if frame.f_globals.get("__name__", "").startswith("petsctorch."):
            with contextlib.suppress(RuntimeError):  # It is still running.
                frame.clear()
