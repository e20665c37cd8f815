"""Ketcheson's ten-stage Runge-Kutta step, rounding as PyClaw's does, with no large temporary."""

from collections.abc import Callable
from typing import Any

import numpy as np

from petsctorch.claw.state import State

# Small enough for a formula's temporaries to stay in the cache.
_BLOCK_VALUES = 1 << 14


def take_ten_stages(solver: Any, state: State, stage: State) -> None:
    """Advance the state from the slope `solver.dq_dt`, with `stage` as the one register."""
    dt = solver.dt

    def slope() -> np.ndarray:
        if solver.call_before_step_each_stage:
            solver.before_step(solver, stage)
        return solver.dq(stage)

    def take_four_stages() -> None:
        for _ in range(4):
            change = slope()
            if solver._torch is not None and solver._is_undisturbed:
                solver._torch.add_quotient(stage.q, change, 6.0)
            else:
                _evaluate(stage.q, lambda q, dq: q + dq / 6.0, stage.q, change)
            del change
            stage.t += dt / 6.0

    _evaluate(stage.q, lambda q, rate: q + dt * rate / 6.0, state.q, solver.dq_dt)
    stage.t = state.t + dt / 6.0
    take_four_stages()
    # A new array, as in PyClaw: a script may have kept the old one as a record.
    fresh = state.q.copy("F") if solver._residence else np.empty(state.q.shape, order="F")
    state.q = _evaluate(fresh, lambda q, s: q / 25.0 + 0.36 * s, state.q, stage.q)
    _evaluate(stage.q, lambda q, s: 15.0 * q - 5.0 * s, state.q, stage.q)
    stage.t = state.t + dt / 3.0
    take_four_stages()
    last = slope()
    state.q = _evaluate(state.q, lambda q, s, dq: q + (0.6 * s + 0.1 * dq), state.q, stage.q, last)


def _evaluate(result: Any, formula: Callable[..., Any], *operands: Any) -> Any:
    """Store a pointwise formula in `result`, which may be an operand, a block at a time."""
    if not isinstance(result, np.ndarray):  # A device wants few launches.
        result[...] = formula(*operands)
        return result
    layers = max(1, _BLOCK_VALUES * result.shape[-1] // result.size)
    for start in range(0, result.shape[-1], layers):
        block = (..., slice(start, start + layers))
        result[block] = formula(*[operand[block] for operand in operands])
    return result
