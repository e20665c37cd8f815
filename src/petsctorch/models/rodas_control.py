"""The step control of one lane of the compiled kernel; `rodas_eager` has the same rules in torch.

Arrays point at the lane's first entry, so that entry i is at [i * LANES].
"""

import math
from typing import Any

import numba

from petsctorch.models.rodas import FIRST_CHANGE, RUNNING_OUT
from petsctorch.models.rodas_lanes import LANES
from petsctorch.models.stepping.sizes import APPEARS, OVERESTIMATE

# Exact arithmetic, and one copy for all reactions and numbers of species.
_rule = numba.njit(error_model="numpy", fastmath=False, no_cpython_wrapper=True)  # type: ignore[call-overload]


@_rule
def advanced(high: float, low: float, step: float) -> tuple[float, float]:
    """Add a step to a clock of two floats, by Kahan's compensated sum."""
    total = high + (low + step)
    return total, (low + step) - (total - high)


@_rule
def copy(source: Any, target: Any, n: int) -> None:
    for i in range(n):
        target[i * LANES] = source[i * LANES]


@_rule
def are_finite(y: Any, f: Any, n: int) -> bool:
    finite = True
    for i in range(n):
        finite &= abs(y[i * LANES]) < math.inf and abs(f[i * LANES]) < math.inf
    return finite


@_rule
def first_step(y: Any, f: Any, rtol: float, atol: Any, n: int) -> float:
    size = speed = 0.0
    for i in range(n):
        scale = atol[i] + rtol * abs(y[i * LANES])
        size += (y[i * LANES] / scale) ** 2
        speed += (f[i * LANES] / scale) ** 2
    return FIRST_CHANGE * math.sqrt(max(size, n) / speed)


@_rule
def first_step_by_rates(y: Any, f: Any, jacobian: Any, by_time: Any, n: int) -> float:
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
def stop_at_zero(y: Any, new: Any, out: Any, n: int) -> None:
    for i in range(n):
        out[i * LANES] = 0.0 if new[i * LANES] < 0.0 <= y[i * LANES] else new[i * LANES]


@_rule
def share_before_zero(y: Any, new: Any, f_at_zero: Any, atol: Any, n: int) -> float:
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
def use_up_traces(y: Any, f: Any, h: float, atol: Any, n: int) -> None:
    """After a NaN: a rate such as -√a has no value beyond zero, so no step can reach it."""
    for i in range(n):
        at = i * LANES
        if 0.0 < y[at] <= atol[at] and y[at] + RUNNING_OUT * h * f[at] < 0.0:
            y[at] = 0.0


@_rule
def has_appeared(y: Any, new: Any, assumed: Any, rtol: float, atol: Any, n: int) -> bool:
    found = False
    for i in range(n):
        found |= _appears(y, new, assumed, rtol, atol, i * LANES)
    return found


@_rule
def _appears(y: Any, new: Any, assumed: Any, rtol: float, atol: Any, at: int) -> bool:
    return assumed[at] == 0.0 and abs(new[at]) > APPEARS * (abs(y[at]) + atol[at] / rtol)


@_rule
def assume_sizes(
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
def confirm_sizes(y: Any, assumed: Any, n: int) -> bool:
    """Forget the assumed sizes if they held; else lower those that did not."""
    held = True
    for i in range(n):
        if assumed[i * LANES] > OVERESTIMATE * abs(y[i * LANES]) > 0.0:
            assumed[i * LANES], held = abs(y[i * LANES]), False
    for i in range(n if held else 0):
        assumed[i * LANES] = 0.0
    return held
