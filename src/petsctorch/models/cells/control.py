"""The step control of the compiled kernel, on masks of lanes; `eager` has the same rules in torch.

No lane's result depends on another's: a branch only skips work that would change no lane.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.memory import Pointer, Tile, Variable
from petsctorch.codegen.cpu.values import Index, Number, Value, maximum, minimum, where
from petsctorch.kernels.small.cpu_sparse import Pattern, Rows, rows_of
from petsctorch.models.cells.stages import Stages
from petsctorch.models.cells.task import (
    FIRST_CHANGE,
    MOST_GROWTH,
    MOST_SHRINK,
    RUNNING_OUT,
    SAFETY,
    Outcome,
)
from petsctorch.models.stepping.schedule import FINEST_STEP, MOST_FINE_STEPS
from petsctorch.models.stepping.sizes import APPEARS, FADED, OVERESTIMATE, ROUNDING

GOING = -1


class Limits(NamedTuple):
    duration: Value
    rtol: Value
    atol: Pointer
    follows_state: Value
    max_steps: Value


def _set(mask: Value, variable: Variable, number: Number) -> None:
    variable.value = where(mask, number, variable.value)


class Control:
    """Each lane's cell, with its clock and its tolerances.

    Attributes:
        y, f, jacobian, by_time: The state, with its rates and their derivatives.
        new: The state after the step that is being tried.
        longest, forced: The cell's bound on its steps, and its 2 n `forced_terms`.
        done, h: The elapsed time, and the length of the step.
        taken: The accepted steps that led to the state.
    """

    def __init__(self, code: Code, stages: Stages, pattern: Pattern, limits: Limits) -> None:
        kind = stages.kind
        self._code, self._kind, self._pattern, self._limits = code, kind, pattern, limits
        self._n = n = len(pattern)
        self.y, self.f, self.by_time, self.new = stages.y, stages.f, stages.by_time, stages.new
        self.jacobian = stages.jacobian
        self.longest, self.forced = code.tile(kind, 1), code.tile(kind, 2 * n)
        self._atol, self._peak, self._assumed, self._probe = (code.tile(kind, n) for _ in range(4))
        # The clock is the sum of two floats.
        self.done, self._done_low, self.h = self._numbers(3)
        self._most_growth, self._steps, self._fine_steps = self._numbers(3)
        # A trial step that gave species their sizes: where it began, its length and what is left.
        self._trial_y = code.tile(kind, n)
        self._trial_done, self._trial_done_low, self._trial_h, self._trial_left = self._numbers(4)
        self.taken, self._trial_taken = (code.variable(0, kind.of("int64")) for _ in range(2))
        self.longest[0] = 1
        for i in self._species():
            self.y[i] = self._trial_y[i] = 1
            self.forced[i] = self.forced[n + i] = self._peak[i] = self._assumed[i] = 0
            self._atol[i] = limits.atol[i]

    def _numbers(self, count: int) -> list[Variable]:
        return [self._code.variable(0, self._kind) for _ in range(count)]

    def _mask(self, first: bool) -> Variable:
        return self._code.variable(first, self._kind.of("bool"))

    def _species(self) -> Iterator[Value]:
        """Loop without unrolling, for work that is rare."""
        return self._code.loop(0, self._n)

    def begin(self, fresh: Value) -> None:
        """Forget some lanes' last cells."""
        for number in (self.done, self._done_low, self._steps, self._fine_steps, self._trial_h):
            _set(fresh, number, 0)
        _set(fresh, self.taken, 0)
        _set(fresh, self._most_growth, MOST_GROWTH)
        for i in self._species():
            self._peak[i] = where(fresh, 0, self._peak[i])
            self._assumed[i] = where(fresh, 0, self._assumed[i])

    def plan(self, busy: Value) -> None:
        """Set the steps and tolerances, from the rates and Jacobians."""
        code, limits = self._code, self._limits
        is_first = busy & self._steps.value.equals(0)
        with code.when(is_first):
            for follows in code.either(limits.follows_state):
                _set(is_first, self.h, self._first_by_rates() if follows else self._first_step())
        bound = minimum(limits.duration - self.done.value, self.longest[0])
        self.h.value = where(busy, where(self.h.value < bound, self.h.value, bound), 1)
        with code.when(limits.follows_state):
            self._follow_state()

    def _first_step(self) -> Value:
        size, speed = self._numbers(2)
        for i in self._species():
            scale = self._limits.atol[i] + self._limits.rtol * abs(self.y[i])
            size.value += (self.y[i] / scale) * (self.y[i] / scale)
            speed.value += (self.f[i] / scale) * (self.f[i] / scale)
        return FIRST_CHANGE * (maximum(size.value, self._n) / speed.value).sqrt()

    def _first_by_rates(self) -> Value:
        """A species that is zero has no time of its own, but its rate has."""
        code, f = self._code, self.f
        rows, shortest = Rows(code, self._pattern, False), code.variable(math.inf, self._kind)
        for i in rows.each():
            bend = code.variable(self.by_time[i])
            for entry, j in rows.entries(i):
                bend.value += self.jacobian[entry] * f[j]
            own = maximum(abs(self.y[i] / f[i]), abs(f[i] / bend.value))
            _set(f[i].differs(0), shortest, minimum(shortest.value, own))
        return FIRST_CHANGE * shortest.value

    def _follow_state(self) -> None:
        """Raise the peaks to the state, and add the default of `stepping.sizes` to `atol`."""
        rows, per_step = rows_of(self._code, self._pattern), 1 / self.h.value
        diagonal = rows.table(_diagonal_entries(self._pattern))
        for i in rows.each():
            (terms,) = self._numbers(1)
            for entry, j in rows.entries(i):
                terms.value += abs(self.jacobian[entry] * self.y[j])
            response = 1 / (per_step + abs(self.jacobian[diagonal[i]]))
            forced = minimum(self.forced[self._n + i], self.forced[i] * response)
            self._peak[i] = peak = maximum(self._peak[i], abs(self.y[i]))
            size = maximum(peak * FADED, self._assumed[i])
            rounding = (terms.value * response + forced) * ROUNDING
            self._atol[i] = self._limits.atol[i] + size * self._limits.rtol + rounding

    def conclude(self, estimate: Tile, rates_at_end: Callable[[Tile], Tile], busy: Value) -> Value:
        """Add `estimate` to `new`, accept or reject the steps and choose the next.

        Returns each lane's outcome, or GOING.
        """
        code, limits, done, h = self._code, self._limits, self.done.value, self.h.value
        root_of_error, is_below_zero = self._measure(estimate)
        accepted, change = code.variable(root_of_error <= 1), code.variable(SAFETY / root_of_error)
        with code.when(busy & (is_below_zero | ~accepted.value)):
            share = self._look_closer(busy, accepted.value, is_below_zero, rates_at_end)
            accepted.value &= ~(share < 1)
            _set(share < 1, change, share)

        is_last = h.equals(limits.duration - done)
        self._fine_steps.value = where((done + h).equals(done), self._fine_steps.value + 1, 0)
        is_fine = (h <= FINEST_STEP * done) | (self._fine_steps.value > MOST_FINE_STEPS)
        stuck = busy & ~is_last & is_fine
        moves = accepted.value & busy & ~stuck
        factor = where(change.value > MOST_SHRINK, change.value, MOST_SHRINK)
        self.h.value = h * minimum(factor, self._most_growth.value)
        self._most_growth.value = where(moves, MOST_GROWTH, 1.0)
        self._move(moves, h)

        finished = code.variable(moves & (is_last | (self.done.value >= limits.duration)))
        on_trial = moves & (self._trial_h.value > 0)
        with code.when(on_trial):
            _set(on_trial, self._trial_left, self._trial_left.value - h)
            has_ended = on_trial & ((self._trial_left.value <= 0) | finished.value)
            finished.value &= ~self._repeat_trials(has_ended)
        self._steps.value += 1
        going = where(self._steps.value >= limits.max_steps, int(Outcome.TOO_MANY_STEPS), GOING)
        outcomes = code.variable(where(finished.value, int(Outcome.FINISHED), going))
        with code.when(stuck):
            is_sound = self._are_finite(self.y) & self._are_finite(self.f)
            cause = where(is_sound, int(Outcome.STEP_TOO_SMALL), int(Outcome.NOT_FINITE))
            _set(stuck, outcomes, cause)
        return outcomes.value

    def _measure(self, estimate: Tile) -> tuple[Value, Value]:
        """Return the fourth root of the scaled error, or NaN, and who has turned negative."""
        (squares,), crossed = self._numbers(1), self._mask(False)
        for i in self._code.span(0, self._n):
            self.new[i] = new = self.new[i] + estimate[i]
            crossed.value |= self._crosses(i)
            scale = maximum(abs(self.y[i]), abs(new)) * self._limits.rtol + self._atol[i]
            scaled = estimate[i] / scale
            squares.value += scaled * scaled + new * 0  # The product is NaN unless `new` is finite.
        return (squares.value * (1 / self._n)).sqrt().sqrt().sqrt(), crossed.value

    def _crosses(self, i: Index) -> Value:
        return (self.new[i] < 0) & (self.y[i] >= 0)

    def _move(self, moves: Value, h: Value) -> None:
        for i in self._code.span(0, self._n):
            self.y[i] = where(moves, self.new[i], self.y[i])
        _set(moves, self.taken, self.taken.value + 1)
        # Kahan's compensated sum.
        high, step = self.done.value, self._done_low.value + h
        _set(moves, self.done, high + step)
        _set(moves, self._done_low, step - ((high + step) - high))

    def _are_finite(self, vector: Tile) -> Value:
        finite = self._mask(True)
        for i in self._species():
            finite.value &= vector[i].is_finite()
        return finite.value

    def _look_closer(
        self, busy: Value, passed: Value, is_below_zero: Value, rates_at_end: Callable[[Tile], Tile]
    ) -> Value:
        """Learn from steps that failed or crossed zero; return the share of each that may stand."""
        code, is_finite = self._code, self._are_finite(self.new)
        with code.when(busy & ~is_finite):
            self._use_up_traces(~is_finite)
        has_appeared, crossed = self._mask(False), busy & passed & is_below_zero
        rejected = busy & ~passed & is_finite & self._limits.follows_state
        for i in code.loop(0, where(rejected.any(), self._n, 0)):
            has_appeared.value |= rejected & self._appears(i)
        share = code.variable(1, self._kind)
        with code.when(crossed | has_appeared.value):
            for i in self._species():
                self._probe[i] = where(crossed & self._crosses(i), 0, self.new[i])
            f = rates_at_end(self._probe)
            share.value = self._share_before_zero(crossed, f)
            with code.when(has_appeared.value):
                self._assume_sizes(has_appeared.value, f)
        return share.value

    def _use_up_traces(self, lanes: Value) -> None:
        """After a NaN: a rate such as -√a has no value beyond zero, so no step can reach it."""
        for i in self._species():
            y = self.y[i]
            runs_out = y + RUNNING_OUT * self.h.value * self.f[i] < 0
            self.y[i] = where(lanes & (y > 0) & (y <= self._atol[i]) & runs_out, 0, y)

    def _share_before_zero(self, lanes: Value, f_at_zero: Tile) -> Value:
        """Return the share of the step that ran no species out, having mended small overshoots."""
        share = self._code.variable(1, self._kind)
        for i in self._species():
            y, new, wrong = self.y[i], self.new[i], lanes & self._crosses(i) & (f_at_zero[i] >= 0)
            is_small = new >= -self._atol[i]
            self.new[i] = where(wrong & is_small, 0, new)
            _set(wrong & ~is_small, share, minimum(share.value, 0.9 * y / (y - new)))
        return share.value

    def _appears(self, i: Index) -> Value:
        known = abs(self.y[i]) + self._atol[i] / self._limits.rtol
        return self._assumed[i].equals(0) & (abs(self.new[i]) > APPEARS * known)

    def _assume_sizes(self, lanes: Value, f_new: Tile) -> None:
        """Take sizes from rejected steps, but for those whose rates show that they blew up."""
        is_trial, h = self._code.variable(lanes), self.h.value
        for i in self._species():
            most = APPEARS * abs(self.new[i])
            is_trial.value &= ~self._appears(i) | ((abs(f_new[i]) * h <= most) & most.is_finite())
        begins = is_trial.value & self._trial_h.value.equals(0)
        for i in self._species():
            takes = is_trial.value & self._appears(i)
            self._assumed[i] = where(takes, abs(self.new[i]), self._assumed[i])
            self._trial_y[i] = where(begins, self.y[i], self._trial_y[i])
        _set(begins, self._trial_done, self.done.value)
        _set(begins, self._trial_done_low, self._done_low.value)
        _set(begins, self._trial_taken, self.taken.value)
        _set(begins, self._trial_h, h)
        _set(begins, self._trial_left, h)

    def _repeat_trials(self, ended: Value) -> Value:
        """Of the trials that have `ended`, start again those that assumed too large a size."""
        wrong = self._mask(False)
        for i in self._species():
            found = abs(self.y[i])
            is_smaller = ended & (self._assumed[i] > OVERESTIMATE * found) & (found > 0)
            self._assumed[i] = where(is_smaller, found, self._assumed[i])
            wrong.value |= is_smaller
        again, held = wrong.value, ended & ~wrong.value
        for i in self._species():
            self._assumed[i] = where(held, 0, self._assumed[i])
            self.y[i] = where(again, self._trial_y[i], self.y[i])
        _set(held, self._trial_h, 0)
        _set(again, self.done, self._trial_done.value)
        _set(again, self._done_low, self._trial_done_low.value)
        _set(again, self.taken, self._trial_taken.value)
        _set(again, self._trial_left, self._trial_h.value)
        _set(again, self.h, MOST_SHRINK * self._trial_h.value)
        return again


def _diagonal_entries(pattern: Pattern) -> list[int]:
    entries = [(i, j) for i, row in enumerate(pattern) for j in row]
    return [entry for entry, (i, j) in enumerate(entries) if i == j]
