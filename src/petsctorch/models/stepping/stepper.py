"""One step of a TS, on a clock and in units that suit the problem."""

import bisect
import ctypes
import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from petsc4py import PETSc

from petsctorch.models.stepping import sizes
from petsctorch.models.stepping.depletion import Depletion
from petsctorch.models.stepping.forcing import safe_step, times_across
from petsctorch.models.stepping.lookout import Lookout
from petsctorch.models.stepping.newton import Newton
from petsctorch.models.stepping.progress import Progress
from petsctorch.models.stepping.schedule import segments
from petsctorch.models.stepping.system import ENDINGS, System, by_cell
from petsctorch.models.stepping.tolerances import Tolerances, extremes
from petsctorch.runtime import libpetsc
from petsctorch.runtime.together import lowest_rank
from petsctorch.solvers.database import reason_name

_Reason = PETSc.TS.ConvergedReason
# PETSC_ERR_FP, which an error estimate of NaN raises on every rank.
_NOT_FINITE_NORM = 72
# After this many rejections in a row PETSc hands back, and the try goes on from a restart.
REJECTIONS_IN_A_TRY = 4
# PETSc's clock is set back to 0 before a step is this small beside it.
_FINE = 1e-7
# A first step spans this share of the solve, unless it would change a species by more than that.
_FIRST_SHARE, _FIRST_CHANGE = 1e-4, 0.01
# Steps that fall by this factor may be closing in on the moment when a tiny species jumps.
_COLLAPSE = 1e-4
# These run their own loop, so one of our steps is a whole solve of theirs.
_WHOLE_SOLVES = {"glle", "radau5"}
# These estimate the error from past steps, so they accept the first after a restart at any length.
_BLIND_AT_FIRST = {"beuler", "cn", "theta", "alpha"}
# With fixed steps these carry at most a slope from one to the next.
_FORGETFUL = {"euler", "rk", "ssp"}


def _is_adaptive(ts: PETSc.TS) -> bool:
    adapt, kind = ctypes.c_void_p(), ctypes.c_char_p()
    libpetsc.call("TSGetAdapt", ts, ctypes.byref(adapt))
    libpetsc.call("TSAdaptGetType", adapt, ctypes.byref(kind))
    return kind.value != b"none"


class Taken(NamedTuple):
    """An accepted step, whose stages are still in the TS. It replaces any from `start` onwards.

    Attributes:
        before, after: The states, in multiples of `units`, as is `atol`.
        bounds: The earliest and the latest time that its functions got.
        exhausted: As for `Depletion.exhausted`.
    """

    start: Fraction
    length: float
    before: PETSc.Vec
    after: PETSc.Vec
    units: np.ndarray
    atol: np.ndarray
    bounds: tuple[float, float]
    exhausted: int | None


class Stepper:
    """Drives `ts`, whose options are set, from `start` towards `end`. All of it is collective.

    Attributes:
        now: The exact time of the state.
        proposal: The length that the next step will try, unless something is in its way.
        max_step: The longest.
        relies_on_past_rates: Whether a change in the rates between steps needs a `load`.
        watcher: Gets each accepted step.
    """

    def __init__(
        self,
        ts: PETSc.TS,
        system: System,
        tolerances: Tolerances,
        span: tuple[Fraction, Fraction],
        max_step: float,
        switch_times: tuple[float, ...],
        *,
        may_overshoot: bool,
        is_explicit: bool,
        retries: bool,
    ) -> None:
        self._ts, self._system, self._tolerances = ts, system, tolerances
        self._comm, self._retries = ts.comm.tompi4py(), retries
        self.now = self._start = self._origin = span[0]
        self._span, self.max_step, self.proposal = float(span[1] - span[0]), max_step, math.nan
        self._v, self._before, self._atol = (system.new_vec() for _ in range(3))
        # A fixed step that fails is cut for a while, and grows back.
        self._cut = math.inf
        self._units = np.ones(self._v.getBlockSize())
        self._end, self._lookout = span[1], Lookout(self._has_events, self._span)
        self._switch_times, self._may_overshoot = sorted(switch_times), may_overshoot
        self._longest, self._steps, self._knows_forcing = 0.0, 0, False
        self._progress = Progress(self._span, self._time_scale)
        self._depletion = Depletion(system, self._comm, self._before)
        self.is_adaptive = adaptive = _is_adaptive(ts)
        self.relies_on_past_rates = adaptive or ts.getType() not in _FORGETFUL
        self._newton = None
        if not is_explicit:
            self._newton = Newton(
                ts, system, self._depletion, tolerances.rtol, self._v.size, is_adaptive=adaptive
            )
        system.time_at = self._time_at
        self.watcher: Callable[[Taken], None] | None = None

    def destroy(self) -> None:
        for vec in (self._v, self._before, self._atol):
            vec.destroy()
        if self._newton:
            self._newton.destroy()
        # These close a cycle, which would keep a grid's worth of memory until the next collection.
        self._system.time_at, self._system.amend_blocks = float, None
        del self._lookout, self._progress, self.watcher

    def load(self, state: torch.Tensor, now: Fraction) -> None:
        """Go on from `state`, (..., species) in the user's units, with no memory of past steps."""
        by_cell(self._v, "w").view(state.shape).copy_(state)
        self._units, self.now = np.ones_like(self._units), now
        self._tolerances.observe(*extremes(self._comm, by_cell(self._v, "r")))
        self._enter_segment()
        self._change_units(self._tolerances.units(self._units, exactly=True))
        # The first solve finds the sizes of the algebraic unknowns, in which the second is exact.
        for _ in range(2 * (self._system.inertia is not None)):
            self._system.settle(self._time_at(0.0), self._v, self._span or 1.0)
            self._tolerances.observe(*extremes(self._comm, self._physical(self._v)))
            self._change_units(self._tolerances.units(self._units, exactly=True))

    def store(self, state: torch.Tensor) -> None:
        state.copy_(self._physical(self._v).view(state.shape))

    def holds(self, state: torch.Tensor) -> bool:
        """Say whether this rank's `state` is still as `store` left it. Not collective."""
        return torch.equal(state, self._physical(self._v).view(state.shape).to(state))

    def rates(self) -> torch.Tensor:
        """Return (cells, species), the present rates in the stepper's own units."""
        # The tolerances are written again before each try, so their Vec is free.
        self._system.rates(self._time_at(self._ts.getTime()), self._v, self._atol)
        return by_cell(self._atol, "r").clone()

    def choose_first_step(self) -> None:
        self.proposal = _FIRST_SHARE * self._span
        if self.is_adaptive:
            self.proposal = min(self.proposal, _FIRST_CHANGE * self._time_scale())

    def step(self) -> None:
        """Take one step; in parts, if a species appears in it."""
        tolerances, start, proposal = self._tolerances, self.now, self.proposal
        known, peak = tolerances.known_sizes, tolerances.peak
        looks_ahead = tolerances.follow_state and proposal < _COLLAPSE * self._longest
        looks_ahead &= self.is_adaptive
        if looks_ahead:
            self._longest, self.proposal = 0.0, sizes.APPEARS * proposal
        tolerances.begin_step(trial_for_all=looks_ahead)
        self._take(None)
        if tolerances.lower_assumed_sizes():
            state, end = self._physical(self._before), self.now
            if looks_ahead and not (tolerances.largest > sizes.APPEARS * known).any():
                tolerances.peak, self.proposal, self._longest = peak, proposal, 0.0
                self.load(state, start)
                return self.step()
            while True:
                tolerances.peak, self.proposal = peak, max(proposal, float(end - start))
                self.load(state, start)
                while self.now < end:
                    self._take(end)
                if not tolerances.lower_assumed_sizes():
                    break
            self._longest = 0.0
        self._steps += 1
        return None

    def interpolate(self, time: Fraction) -> None:
        """Go back to a time within the last step. No step may follow."""
        self._ts.interpolate(float(time - self._origin), self._before)
        self._before.copy(self._v)
        self.now = time

    def _take(self, limit: Fraction | None) -> None:
        """Try until a step is accepted, which ends by `limit`."""
        while True:
            start, failures = self.now, self._ts.getSNESFailures()
            accepted = self._try(limit)
            failures = self._ts.getSNESFailures() - failures
            elapsed, gained = float(self.now - self._start), float(self.now - start)
            self._progress.check(elapsed, gained, min(self.proposal, self._cut), failures)
            if accepted:
                self._longest = max(self._longest, gained)
                self._system.forget_fault()
                return

    def _try(self, limit: Fraction | None) -> bool:
        ts, tolerances = self._ts, self._tolerances
        if (units := tolerances.units(self._units)) is not self._units:
            self._change_units(units)
        if self.now >= self._lookout.segment.end:
            self._enter_segment()
        if min(self.proposal, self._cut, self.max_step) < _FINE * ts.getTime():
            self._restart()
        if self.is_adaptive and ts.getTime() == 0 and ts.getType() in _BLIND_AT_FIRST:
            cautious = _FIRST_SHARE * min(self._span, 10 * self._time_scale())
            self.proposal = min(self.proposal, cautious)
        length, limit = self._plan(limit)
        self._set_tolerances()
        self._v.copy(self._before)
        began, rejections, failures = ts.getTime(), ts.getStepRejections(), ts.getSNESFailures()
        is_taken = self._run(length)
        was_rejected = ts.getStepRejections() > rejections
        taken = float(Fraction(ts.getTime()) - Fraction(began))
        time = self._time_at(began + (taken if is_taken else length))

        lowest, highest = self._measure(self._v if is_taken else self._before)
        if tolerances.follow_state and was_rejected:
            self._allow_for_rounding(time)
        failed, size = ts.getSNESFailures() > failures, np.maximum(-lowest, highest)
        if self._depletion.finds_new_sinks(time, lowest, size, failed):
            if self._newton:
                self._newton.follow_depletion()
            return self._go_back(length)
        if not is_taken:
            return self._go_back(ts.getTimeStep())
        if self.is_adaptive and not self._lookout.approves(self.now, taken):
            return self._go_back(taken)
        if self._depletion.is_active and lowest.min() < 0:
            if not self._depletion.mend(time, self._v):
                return self._go_back(taken / 2)
            lowest, highest = self._measure(self._v)

        if self.watcher:
            segment, gone = self._lookout.segment, self._depletion.exhausted(time, self._v)
            states = self._before, self._v, self._units, tolerances.atol / self._units
            self.watcher(Taken(self.now, taken, *states, (segment.earliest, segment.latest), gone))
        tolerances.observe(lowest * self._units, highest * self._units)
        is_whole = ts.getTime() >= began + length
        if is_whole and length == float(limit - self.now):
            self.now = limit
        else:
            self.now = min(self._origin + Fraction(ts.getTime()), limit)
        if not self.is_adaptive:
            self._cut = 2 * (taken if was_rejected else self._cut)
        # A step that was only shortened to fit says nothing against the longer one.
        fits = is_whole and ts.getTimeStep() >= length and length < self.proposal
        self.proposal = max(ts.getTimeStep(), self.proposal * (fits or not self.is_adaptive))
        if self.is_adaptive:
            self.proposal *= self._progress.foreseen_fall(self.proposal, was_rejected)
        return True

    def _plan(self, limit: Fraction | None) -> tuple[float, Fraction]:
        """Return the length of the next try, and the time that it must not pass."""
        wanted = self._span if self._ts.getType() in _WHOLE_SOLVES else self.proposal
        length = min(wanted, self._cut, self.max_step)
        if self.is_adaptive:
            length = self._lookout.longest_step(self.now, length)
        stop = self._lookout.segment.end
        if limit is not None:
            stop = min(stop, limit)
        elif self._may_overshoot and stop == self._end:
            return length, self.now + Fraction(length)
        # PETSc's own rule for the last two steps, which avoids a sliver at the end.
        left, stretch = float(stop - self.now), 1.01 if self._steps else 1.0
        if min(stretch * length, self.max_step) * (1 + 1e-12) >= left:
            return left, stop
        return min(length, left / 2) if self._steps else length, stop

    def _time_scale(self) -> float:
        fastest = np.abs(extremes(self._comm, self.rates())).max(axis=0) * self._units
        size = self._tolerances.largest
        if not self._tolerances.follow_state:
            size = size + self._tolerances.atol
        # A step meets a rate that is not finite again, and reports it.
        moves = (size > 0) & (fastest > 0) & np.isfinite(fastest)
        return float((size[moves] / fastest[moves]).min(initial=math.inf))

    def _has_events(self, times: torch.Tensor, in_hindsight: bool = False) -> bool:
        states = (self._before, self._v) if in_hindsight else (self._v,)
        is_rough = self._system.has_events(times, *(by_cell(state, "r") for state in states))
        return lowest_rank(self._comm, is_rough) is not None

    def _enter_segment(self) -> None:
        if self.now < self._end:
            at = bisect.bisect_right(self._switch_times, self.now)  # Frames may be thousands.
            near = tuple(self._switch_times[max(at - 1, 0) : at + 1])
            self._lookout.enter(segments(self.now, self._end, near)[0])
        self._restart()

    def _run(self, length: float) -> bool:
        """Let PETSc take a step; return False if it should try again with a shorter one."""
        ts = self._ts
        try:
            if ts.getType() in _WHOLE_SOLVES:
                ts.setMaxTime(ts.getTime() + length)
                ts.setTimeStep(min(self.proposal, length))
                ts.solve(self._v)
            else:
                ts.setTimeStep(length)
                ts.step()
        except PETSc.Error as error:
            if error.ierr != _NOT_FINITE_NORM:
                raise
            raise FloatingPointError("the error estimate is not finite") from None
        reason = ts.getConvergedReason()
        if reason < 0 and not (self._retries and reason == _Reason.DIVERGED_STEP_REJECTED):
            raise ArithmeticError(f"time stepping ended with {reason_name(_Reason, reason)}")
        return reason >= 0

    def _measure(self, v: PETSc.Vec) -> np.ndarray:
        ends = isinstance(self._system.fault, ENDINGS)
        found = extremes(self._comm, by_cell(v, "r"), ends)
        if not np.isfinite(found).all():
            raise FloatingPointError("the next step gave a state that is not finite")
        return found

    def _allow_for_rounding(self, time: float) -> None:
        system, v = self._system, by_cell(self._before, "r")
        if not self._knows_forcing:
            times = times_across(float(self._start), self._span, safe_step(self._span))
            system.measure_forcing(times, v)
            self._knows_forcing = True
        terms = system.term_sizes(time, v, self._ts.getTimeStep())
        largest = extremes(self._comm, terms[None])[1] * self._units
        self._tolerances.term_sizes = np.where(np.isfinite(largest), largest, 0.0)

    def _go_back(self, length: float) -> bool:
        self._before.copy(self._v)
        if self.is_adaptive:
            self.proposal = length
        else:
            self._cut = length
        self._restart()
        return False

    def _set_tolerances(self) -> None:
        atol = self._tolerances.atol / self._units
        self._depletion.begin_step(atol, self._tolerances.lowest / self._units)
        if self._newton:
            self._newton.begin_step(atol, self._tolerances.has_empty_cells)
        if self.is_adaptive:
            by_cell(self._atol, "w").copy_(torch.from_numpy(atol))
            if (inertia := self._system.inertia) is not None:  # They have no error of their own.
                by_cell(self._atol, "rw").masked_fill_(inertia == 0, math.inf)
            self._ts.setTolerances(atol=self._atol)

    def _change_units(self, units: np.ndarray) -> None:
        device = self._system.device
        by_cell(self._v, "rw").mul_(torch.from_numpy(self._units / units).to(device))
        self._units, self._system.units = units, torch.from_numpy(units).to(device)
        self._restart()

    def _restart(self) -> None:
        """Forget past steps, and set PETSc's clock to 0."""
        if self._ts.getType() == "glee":  # It reads the state only as it sets up.
            self._ts.reset()
        self._ts.setSolution(self._v)
        self._ts.restartStep()
        if self._newton:
            self._newton.restart()
        self._ts.setTime(0.0)
        self._origin = self.now
        self._origin_parts = float(self.now), float(self.now - Fraction(float(self.now)))

    def _time_at(self, on_clock: float) -> float:
        high, low = self._origin_parts
        segment = self._lookout.segment
        return min(max(high + (low + on_clock), segment.earliest), segment.latest)

    def _physical(self, v: PETSc.Vec) -> torch.Tensor:
        return by_cell(v, "r") * self._system.units
