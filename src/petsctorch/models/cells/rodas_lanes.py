"""The arithmetic of one Rodas4 step for several cells at once, one in each SIMD lane.

Entry i of lane l is at [i * LANES + l]. No lane's result depends on another's.
"""

from typing import Any

import numpy as np

from petsctorch.codegen.cpu.compiler import inlined
from petsctorch.codegen.cpu.lanes import any_lane, load, magnitude, store, where, zeros
from petsctorch.models.cells.rodas import DRIFT, GAMMA, STAGES, A, C
from petsctorch.models.stepping.sizes import FADED, ROUNDING

LANES = 8
# Rows change places only for a pivot this much larger, which keeps it rare and the growth small.
_PIVOT_GAIN = 4.0


@inlined
def _get(memory: Any, entry: int) -> Any:
    return load(memory, entry * LANES, zeros(np.float64, LANES))


@inlined
def _larger(a: Any, b: Any) -> Any:
    return where(a > b, a, b)


@inlined
def _swap(memory: Any, first: int, second: int, mask: Any) -> None:
    a, b = _get(memory, first), _get(memory, second)
    store(memory, first * LANES, where(mask, b, a))
    store(memory, second * LANES, where(mask, a, b))


@inlined
def factor(matrix: Any, h: Any, swaps: Any, swapped_rows: Any, n: int) -> int:
    """Replace the Jacobian J by the LU factors of J - I / (GAMMA h), with reciprocal pivots.

    Returns how many exchanges of rows there were, each noted in `swaps` and `swapped_rows`.
    """
    one = zeros(np.float64, LANES) + 1.0
    shift = one / (_get(h, 0) * GAMMA)
    for i in range(n):
        store(matrix, (i * n + i) * LANES, _get(matrix, i * n + i) - shift)
    count = 0
    for k in range(n):
        for i in range(k + 1, n):
            pivot = magnitude(_get(matrix, k * n + k))
            larger = magnitude(_get(matrix, i * n + k)) > pivot * _PIVOT_GAIN
            if any_lane(larger):
                for j in range(n):
                    _swap(matrix, k * n + j, i * n + j, larger)
                store(swaps, count * LANES, where(larger, 1.0, one - one))
                swapped_rows[count] = k * n + i
                count += 1
        reciprocal = one / _get(matrix, k * n + k)
        store(matrix, (k * n + k) * LANES, reciprocal)
        for i in range(k + 1, n):
            below = _get(matrix, i * n + k) * reciprocal
            store(matrix, (i * n + k) * LANES, below)
            if any_lane(below != 0.0):  # Chemistry is sparse.
                for j in range(k + 1, n):
                    entry = _get(matrix, i * n + j) - below * _get(matrix, k * n + j)
                    store(matrix, (i * n + j) * LANES, entry)
    return count


@inlined
def solve(factors: Any, swaps: Any, swapped_rows: Any, count: int, x: Any, n: int) -> None:
    for swap in range(count):
        _swap(x, swapped_rows[swap] // n, swapped_rows[swap] % n, _get(swaps, swap) > 0.0)
    for i in range(n):
        total = _get(x, i)
        for k in range(i):
            total -= _get(factors, i * n + k) * _get(x, k)
        store(x, i * LANES, total)
    for i in range(n - 1, -1, -1):
        total = _get(x, i)
        for k in range(n - 1, i, -1):
            total -= _get(factors, i * n + k) * _get(x, k)
        store(x, i * LANES, total * _get(factors, i * n + i))


@inlined
def stage_argument(stage: int, y: Any, increments: Any, argument: Any, n: int) -> None:
    for i in range(n):
        total = _get(y, i)
        for earlier in range(stage):
            total += _get(increments, earlier * n + i) * A[stage, earlier]
        store(argument, i * LANES, total)


@inlined
def stage_right_side(stage: int, f: Any, by_time: Any, h: Any, increments: Any, n: int) -> None:
    """Put the stage's right-hand side, negated as the matrix is, where its increment will be."""
    zero, step = zeros(np.float64, LANES), _get(h, 0)
    per_step, drift = (zero + 1.0) / step, step * DRIFT[stage]
    for i in range(n):
        history = zero
        for earlier in range(stage):
            history += _get(increments, earlier * n + i) * C[stage, earlier]
        right = _get(f, i) + history * per_step + _get(by_time, i) * drift
        store(increments, (stage * n + i) * LANES, zero - right)


@inlined
def follow_state(lanes: Any, h: Any, rtol: float, n: int) -> None:
    """Raise the lanes' `peak` to the state, and add the default of `stepping.sizes` to `atol`."""
    y, jacobian, peak, assumed, atol = (
        lanes.y,
        lanes.jacobian,
        lanes.peak,
        lanes.assumed,
        lanes.atol,
    )
    zero = zeros(np.float64, LANES)
    per_step = (zero + 1.0) / _get(h, 0)
    for i in range(n):
        terms = zero
        for j in range(n):
            terms += magnitude(_get(jacobian, i * n + j) * _get(y, j))
        damping = per_step + magnitude(_get(jacobian, i * n + i))
        forced, most = _get(lanes.forced, i) / damping, _get(lanes.forced, n + i)
        rounding = (terms / damping + where(forced < most, forced, most)) * ROUNDING
        largest = _larger(_get(peak, i), magnitude(_get(y, i)))
        store(peak, i * LANES, largest)
        size = _larger(largest * FADED, _get(assumed, i))
        store(atol, i * LANES, _get(atol, i) + size * rtol + rounding)


@inlined
def finish(
    y: Any, increments: Any, argument: Any, rtol: float, atol: Any, below_zero: Any, n: int
) -> Any:
    """Turn `argument` into the new state; return the mean square of its scaled error, or NaN.

    `below_zero` gets 1 in the lanes where a species has turned negative.
    """
    squares = crossed = zero = zeros(np.float64, LANES)
    for i in range(n):
        estimate = _get(increments, (STAGES - 1) * n + i)
        new = _get(argument, i) + estimate
        store(argument, i * LANES, new)
        crossed = where(_get(y, i) < 0.0, crossed, where(new < zero, 1.0, crossed))
        scaled = estimate / (_larger(magnitude(_get(y, i)), magnitude(new)) * rtol + _get(atol, i))
        squares += scaled * scaled + new * 0.0  # The product is NaN unless `new` is finite.
    store(below_zero, 0, crossed)
    return squares / n
