"""Run a TS to its end, keep each good step, and turn any failure into one error on all ranks."""

import math
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from petsc4py import PETSc

from petsctorch.grid.field import Field
from petsctorch.models.equations import Equations
from petsctorch.runtime.together import failing_together, lowest_rank
from petsctorch.solvers.database import reason_name

# PETSC_ERR_FP, which an error estimate of NaN raises on every rank.
_NOT_FINITE_NORM = 72
# A step this small, beside the time, is closing in on a point that it cannot pass.
_SMALLEST_STEP = 1e-13
_STOP = PETSc.TS.ConvergedReason.CONVERGED_USER


class _Model(Protocol):
    state: Field
    time: float
    step_size: float | None


def march(
    model: _Model,
    ts: PETSc.TS,
    u: PETSc.Vec,
    equations: Equations,
    on_step: Callable[[Any], object] | None,
) -> None:
    """Solve from `u`, and copy each accepted step into `model`. Collective."""
    comm = model.state.grid.comm
    is_watched = lowest_rank(comm, on_step is not None) is not None
    failure: BaseException | None = None

    def accept(ts: PETSc.TS) -> None:
        nonlocal failure
        if ts.getConvergedReason() < 0:
            return
        try:
            _keep_step(model, ts, u)
            equations.fault = None
            if is_watched:
                with failing_together(comm):
                    wants_stop = on_step is not None and _is_true(on_step(model))
                if lowest_rank(comm, wants_stop) is not None:
                    ts.setConvergedReason(_STOP)
        except (Exception, SystemExit) as error:
            failure = error
            ts.setConvergedReason(_STOP)

    ts.setPostStep(accept)
    try:
        ts.solve(u)
    except PETSc.Error as error:
        if error.ierr != _NOT_FINITE_NORM:
            raise
        failure = FloatingPointError("the error estimate is not finite")
    if ts.getConvergedReason() < 0:
        reason = reason_name(PETSc.TS.ConvergedReason, ts.getConvergedReason())
        failure = ArithmeticError(f"time stepping ended with {reason}")
    # A fault in the user's function is the cause; PETSc's reason is only its effect.
    causes = [equations.fault, failure] if failure is not None else []
    equations.fault = failure = None
    for cause in causes:
        _release_callback(cause)
    for cause in causes:
        with failing_together(comm):
            if cause is not None:
                cause.add_note(f"(the last good state, at t = {model.time:g}, is kept)")
                raise cause
    # -ts_exact_final_time interpolate goes back after the last step.
    model.state.from_vec(u)
    model.time = ts.getSolveTime()


def _keep_step(model: _Model, ts: PETSc.TS, u: PETSc.Vec) -> None:
    if not math.isfinite(u.norm()):
        raise FloatingPointError("the next step gave a state that is not finite")
    model.state.from_vec(u)
    model.time, model.step_size = ts.getTime(), ts.getTimeStep()
    if ts.getTimeStep() < _SMALLEST_STEP * abs(model.time) and not ts.getConvergedReason():
        raise FloatingPointError(f"the step fell to {model.step_size:g}")


def _is_true(result: Any) -> bool:
    """Take NumPy's and torch's True too, but not whatever else a logging call may return."""
    return (result.item() if getattr(result, "ndim", None) == 0 else result) is True


def _release_callback(error: BaseException | None) -> None:
    """Empty our own frames in an error from a callback, and keep the user's for a debugger.

    They hold the TS and its Vecs, perhaps on one rank alone, and PETSc frees only what all have
    let go of together.
    """
    frames = [frame for frame, _ in traceback.walk_tb(getattr(error, "__traceback__", None))]
    caller: FrameType | None = frames[0].f_back if frames else None
    while caller is not None and caller.f_code is not march.__code__:
        frames.append(caller)
        caller = caller.f_back
    for frame in frames:
        if frame.f_globals.get("__name__", "").startswith("petsctorch."):
            frame.clear()
