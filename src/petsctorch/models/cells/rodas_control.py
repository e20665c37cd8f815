"""The step control of the compiled kernel; `rodas_eager` has the same rules in torch.

It is the same for every reaction, so it is compiled apart from them, once on a machine. The private
functions get pointers to a lane's first entry, so that entry i is at [i * LANES].
"""

import math
from typing import Any, NamedTuple

import numba

from petsctorch.codegen.cpu.compiler import Kernel, specialised
from petsctorch.codegen.cpu.lanes import shifted
from petsctorch.models.cells.rodas import (
    FIRST_CHANGE,
    MOST_GROWTH,
    MOST_SHRINK,
    RUNNING_OUT,
    SAFETY,
    Outcome,
)
from petsctorch.models.cells.rodas_lanes import LANES, follow_state
from petsctorch.models.stepping.schedule import FINEST_STEP, MOST_FINE_STEPS
from petsctorch.models.stepping.sizes import APPEARS, OVERESTIMATE

_FINISHED, _NOT_FINITE, _STEP_TOO_SMALL, _TOO_MANY_STEPS = map(int, Outcome)
GOING = IDLE = -1
# Each lane's numbers: entry k is at [k * LANES + lane]. The clock is the sum of its two parts.
DONE, DONE_LOW, H, ROOT_OF_ERROR, BELOW_ZERO, _MOST_GROWTH, _STEPS, _FINE_STEPS = range(8)
# Of a trial step that gave species their sizes: where it began, its length and what is left.
_TRIAL_DONE, _TRIAL_DONE_LOW, _TRIAL_H, _TRIAL_LEFT, NUMBERS = range(8, 13)

# With exact arithmetic, which the clock needs.
_rule = numba.njit(error_model="numpy", fastmath=False, no_cpython_wrapper=True)  # type: ignore[call-overload]


class Lanes(NamedTuple):
    """Pointers to n entries for each lane, but n² for `jacobian` and NUMBERS for `numbers`."""

    numbers: Any
    y: Any
    f: Any
    jacobian: Any
    by_time: Any
    new: Any
    # Where the control wants to know the rates, and those rates.
    probe: Any
    probe_f: Any
    atol: Any
    peak: Any
    assumed: Any
    trial_y: Any
    # 2 n entries: the cell's `forced_terms`.
    forced: Any


class Limits(NamedTuple):
    n: int
    duration: float
    rtol: float
    atol: Any
    follows_state: bool
    max_steps: int


@specialised
def beginning() -> Kernel:
    def begin(lanes: Lanes, lane: int, limits: Limits) -> None:
        """Forget a lane's last cell."""
        for k in range(NUMBERS):
            lanes.numbers[k * LANES + lane] = 0.0
        lanes.numbers[H * LANES + lane] = 1.0
        lanes.numbers[_MOST_GROWTH * LANES + lane] = MOST_GROWTH
        for i in range(limits.n):
            lanes.peak[i * LANES + lane] = lanes.assumed[i * LANES + lane] = 0.0
            lanes.atol[i * LANES + lane] = limits.atol[i]
            lanes.forced[i * LANES + lane] = lanes.forced[(limits.n + i) * LANES + lane] = 0.0

    return begin


@specialised
def planning() -> Kernel:
    def plan(lanes: Lanes, cells: Any, longest: Any, limits: Limits) -> None:
        """Set all lanes' steps and tolerances, from their rates and Jacobians."""
        n, h = limits.n, shifted(lanes.numbers, H * LANES)
        for lane in range(LANES):
            if cells[lane] == IDLE:
                continue
            if lanes.numbers[_STEPS * LANES + lane] == 0:
                y, f = shifted(lanes.y, lane), shifted(lanes.f, lane)
                if limits.follows_state:
                    jacobian, by_time = shifted(lanes.jacobian, lane), shifted(lanes.by_time, lane)
                    h[lane] = _first_step_by_rates(y, f, jacobian, by_time, n)
                else:
                    h[lane] = _first_step(y, f, limits.rtol, limits.atol, n)
            left = limits.duration - lanes.numbers[DONE * LANES + lane]
            if not h[lane] < min(left, longest[cells[lane]]):
                h[lane] = min(left, longest[cells[lane]])
        if limits.follows_state:
            for entry in range(n * LANES):
                lanes.atol[entry] = limits.atol[entry // LANES]
            follow_state(lanes, h, limits.rtol, n)

    return plan


@specialised
def probing() -> Kernel:
    def wants_probe(lanes: Lanes, lane: int, limits: Limits) -> bool:
        """Say whether the verdict on a step needs the rates at `probe`, and if so write that."""
        n, own = limits.n, shifted(lanes.numbers, lane)
        y, new, atol = shifted(lanes.y, lane), shifted(lanes.new, lane), shifted(lanes.atol, lane)
        if own[ROOT_OF_ERROR * LANES] <= 1.0:
            if own[BELOW_ZERO * LANES] > 0.0:
                _stop_at_zero(y, new, shifted(lanes.probe, lane), n)
            return own[BELOW_ZERO * LANES] > 0.0
        if not _are_finite(new, new, n):
            _use_up_traces(y, shifted(lanes.f, lane), own[H * LANES], atol, n)
            return False
        _copy(new, shifted(lanes.probe, lane), n)
        assumed = shifted(lanes.assumed, lane)
        return limits.follows_state and _has_appeared(y, new, assumed, limits.rtol, atol, n)

    return wants_probe


@specialised
def concluding() -> Kernel:
    def conclude(lanes: Lanes, lane: int, is_probed: bool, limits: Limits) -> int:
        """Accept or reject a lane's step and choose the next; return its outcome, or GOING."""
        n, own = limits.n, shifted(lanes.numbers, lane)
        y, new, atol = shifted(lanes.y, lane), shifted(lanes.new, lane), shifted(lanes.atol, lane)
        assumed, probe_f = shifted(lanes.assumed, lane), shifted(lanes.probe_f, lane)
        done, h, error = own[DONE * LANES], own[H * LANES], own[ROOT_OF_ERROR * LANES]
        accepted, change = error <= 1.0, SAFETY / error
        if is_probed and accepted:
            share = _share_before_zero(y, new, probe_f, atol, n)
            if share < 1.0:
                accepted, change = False, share
        elif is_probed:
            is_trial = _assume_sizes(y, new, probe_f, h, assumed, limits.rtol, atol, n)
            if is_trial and own[_TRIAL_H * LANES] == 0.0:
                _copy(y, shifted(lanes.trial_y, lane), n)
                own[_TRIAL_DONE * LANES], own[_TRIAL_DONE_LOW * LANES] = done, own[DONE_LOW * LANES]
                own[_TRIAL_H * LANES] = own[_TRIAL_LEFT * LANES] = h
        if not change > MOST_SHRINK:
            change = MOST_SHRINK

        outcome, is_last = GOING, h == limits.duration - done
        own[_FINE_STEPS * LANES] = own[_FINE_STEPS * LANES] + 1 if done + h == done else 0
        if not is_last and (h <= FINEST_STEP * done or own[_FINE_STEPS * LANES] > MOST_FINE_STEPS):
            return _STEP_TOO_SMALL if _are_finite(y, shifted(lanes.f, lane), n) else _NOT_FINITE
        own[H * LANES] *= min(change, own[_MOST_GROWTH * LANES])
        own[_MOST_GROWTH * LANES] = MOST_GROWTH if accepted else 1.0
        if accepted:
            _copy(new, y, n)
            own[DONE * LANES], own[DONE_LOW * LANES] = _advanced(done, own[DONE_LOW * LANES], h)
            if is_last or own[DONE * LANES] >= limits.duration:
                outcome = _FINISHED
            if own[_TRIAL_H * LANES] > 0.0:
                own[_TRIAL_LEFT * LANES] -= h
                has_ended = own[_TRIAL_LEFT * LANES] <= 0.0 or outcome == _FINISHED
                if has_ended and _repeats_trial(own, y, shifted(lanes.trial_y, lane), assumed, n):
                    outcome = GOING
        own[_STEPS * LANES] += 1
        is_spent = outcome == GOING and own[_STEPS * LANES] == limits.max_steps
        return _TOO_MANY_STEPS if is_spent else outcome

    return conclude


@_rule
def _advanced(high: float, low: float, step: float) -> tuple[float, float]:
    """Add a step to a clock of two floats, by Kahan's compensated sum."""
    total = high + (low + step)
    return total, (low + step) - (total - high)


@_rule
def _copy(source: Any, target: Any, n: int) -> None:
    for i in range(n):
        target[i * LANES] = source[i * LANES]


@_rule
def _are_finite(y: Any, f: Any, n: int) -> bool:
    finite = True
    for i in range(n):
        finite &= abs(y[i * LANES]) < math.inf and abs(f[i * LANES]) < math.inf
    return finite


@_rule
def _first_step(y: Any, f: Any, rtol: float, atol: Any, n: int) -> float:
    size = speed = 0.0
    for i in range(n):
        scale = atol[i] + rtol * abs(y[i * LANES])
        size += (y[i * LANES] / scale) ** 2
        speed += (f[i * LANES] / scale) ** 2
    return FIRST_CHANGE * math.sqrt(max(size, n) / speed)


@_rule
def _first_step_by_rates(y: Any, f: Any, jacobian: Any, by_time: Any, n: int) -> float:
    """A species that is zero has no time of its own, but its rate has."""
    shortest = math.inf
    for i in range(n):
        if f[i * LANES] != 0.0:
            bend = by_time[i * LANES]
            for j in range(n):
                bend += jacobian[(i * n + j) * LANES] * f[j * LANES]
            own = max(abs(y[i * LANES] / f[i * LANES]), abs(f[i * LANES] / bend))
            shortest = min(shortest, own)
    return FIRST_CHANGE * shortest


@_rule
def _stop_at_zero(y: Any, new: Any, out: Any, n: int) -> None:
    for i in range(n):
        out[i * LANES] = 0.0 if new[i * LANES] < 0.0 <= y[i * LANES] else new[i * LANES]


@_rule
def _share_before_zero(y: Any, new: Any, f_at_zero: Any, atol: Any, n: int) -> float:
    """Return the share of the step that ran no species out, having mended small overshoots."""
    share = 1.0
    for i in range(n):
        at = i * LANES
        if new[at] < 0.0 <= y[at] and f_at_zero[at] >= 0.0:
            if new[at] >= -atol[at]:
                new[at] = 0.0
            else:
                share = min(share, 0.9 * y[at] / (y[at] - new[at]))
    return share


@_rule
def _use_up_traces(y: Any, f: Any, h: float, atol: Any, n: int) -> None:
    """After a NaN: a rate such as -√a has no value beyond zero, so no step can reach it."""
    for i in range(n):
        at = i * LANES
        if 0.0 < y[at] <= atol[at] and y[at] + RUNNING_OUT * h * f[at] < 0.0:
            y[at] = 0.0


@_rule
def _has_appeared(y: Any, new: Any, assumed: Any, rtol: float, atol: Any, n: int) -> bool:
    found = False
    for i in range(n):
        found |= _appears(y, new, assumed, rtol, atol, i * LANES)
    return found


@_rule
def _appears(y: Any, new: Any, assumed: Any, rtol: float, atol: Any, at: int) -> bool:
    return assumed[at] == 0.0 and abs(new[at]) > APPEARS * (abs(y[at]) + atol[at] / rtol)


@_rule
def _assume_sizes(
    y: Any, new: Any, f_new: Any, h: float, assumed: Any, rtol: float, atol: Any, n: int
) -> bool:
    """Take sizes from a rejected step, unless its rates show that it blew up."""
    for i in range(n):
        at = i * LANES
        is_sound = abs(f_new[at]) * h <= APPEARS * abs(new[at]) < math.inf
        if _appears(y, new, assumed, rtol, atol, at) and not is_sound:
            return False
    for i in range(n):
        if _appears(y, new, assumed, rtol, atol, i * LANES):
            assumed[i * LANES] = abs(new[i * LANES])
    return True


@_rule
def _repeats_trial(own: Any, y: Any, trial_y: Any, assumed: Any, n: int) -> bool:
    """Forget the assumed sizes if they held; else lower them, and go back to the trial's start."""
    held = True
    for i in range(n):
        if assumed[i * LANES] > OVERESTIMATE * abs(y[i * LANES]) > 0.0:
            assumed[i * LANES], held = abs(y[i * LANES]), False
    if held:
        own[_TRIAL_H * LANES] = 0.0
        for i in range(n):
            assumed[i * LANES] = 0.0
        return False
    _copy(trial_y, y, n)
    own[DONE * LANES] = own[_TRIAL_DONE * LANES]
    own[DONE_LOW * LANES] = own[_TRIAL_DONE_LOW * LANES]
    own[_TRIAL_LEFT * LANES] = own[_TRIAL_H * LANES]
    own[H * LANES] = MOST_SHRINK * own[_TRIAL_H * LANES]
    return True
