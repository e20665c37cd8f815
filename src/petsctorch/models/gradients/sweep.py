"""The backward pass of a trajectory: from its last output to its start, step by step."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from mpi4py import MPI
from petsc4py import PETSc
from torch import Tensor

from petsctorch.bridge.streams import one_stream
from petsctorch.grid.communicators import free_dropped_objects
from petsctorch.models.gradients.hidden_events import has_hidden_events
from petsctorch.models.gradients.method import Method
from petsctorch.models.gradients.problem import Problem
from petsctorch.models.gradients.stepping_back import SteppingBack
from petsctorch.models.gradients.tape import Step, Tape
from petsctorch.models.stepping.forcing import safe_step
from petsctorch.models.stepping.interrupts import interrupts_as_faults
from petsctorch.models.stepping.system import by_cell
from petsctorch.runtime.gradients import warn_user
from petsctorch.runtime.together import failing_together, require_same
from petsctorch.solvers.database import with_defaults
from petsctorch.solvers.stencil_system import NotConvergedError, transposable

_PEAK = PETSc.NormType.INFINITY
# Halvings of a blind step: at most, and for the sake of the inputs, whose gradient may be rounding.
_MOST_HALVINGS, _FOR_INPUTS = 12, 6
# The error of a blind step's adjoint, over `rtol`; and the least that the solves can show.
_SHARE, _LEAST = 10.0, 1e-10
# Twice the parts lessen the error about so many times.
_GAIN = 10
# A step with hidden events is cut so much finer than the longest that would notice them.
_PARTS_OF_SAFE_STEP = 2
# An adjoint that decays in a step is measured against at least this share of what it was.
_DECAYED = 1e-2
_UNSETTLED = (
    "the gradient of trajectory may be wrong: the state hardly changes in the step from t = {:g}, "
    "and finer steps still changed its gradient by {:.1g} of its size; give a max_step"
)
_JUMPED = (
    "the gradient of trajectory may be wrong: the rate jumps as a threshold is crossed, and the "
    "gradient leaves out that this moment moves; smooth the switch, as by torch.sigmoid"
)


@dataclass
class Course:
    """A solve as it went, which is the `node.Record` of a trajectory.

    Attributes:
        options: Those of the linear solver.
        rtol, error: The tolerance of a step, and of all transposed solves together.
        marks: For each output, the steps before it.
        first: The first state, whose algebraic unknowns have settled.
        row_weights: The `Rows.weights` of the algebraic equations.
        has_jumped: Whether the rate has, at a threshold, on any rank.
    """

    problem: Problem
    method: Method
    tape: Tape
    options: dict[str, Any]
    rtol: float
    error: float
    times: list[float]
    start: float
    marks: list[int] = field(default_factory=list)
    first: Tensor | None = None
    row_weights: Tensor | None = None
    has_jumped: bool = False

    def gradients(self, by_result: Tensor) -> list[Tensor]:
        require_same(self.problem.comm, "backward", times=self.times, steps=len(self.tape))
        # BiCGStab needs less memory and time, but may break down.
        if not self.method.is_explicit:
            with contextlib.suppress(NotConvergedError):
                return self._swept(by_result, is_hasty=True)
        return self._swept(by_result, is_hasty=False)

    def _swept(self, by_result: Tensor, *, is_hasty: bool) -> list[Tensor]:
        problem, prefix = self.problem, self.problem.model._prefix
        with contextlib.ExitStack() as stack:
            stack.callback(free_dropped_objects, problem.comm)
            stack.enter_context(one_stream(problem.model._device))
            error = self.error / max(len(self.tape), 1)
            # The choice of a preconditioner reads this. A stage's right-hand side is small already.
            stack.enter_context(with_defaults(prefix, {"ksp_rtol": error**0.5} | self.options))
            stack.enter_context(transposable(problem.comm, prefix))
            tolerances = self.rtol, self.error, error
            back = SteppingBack(problem, self.method, stack, *tolerances, is_hasty=is_hasty)
            stack.enter_context(interrupts_as_faults(back.equations))
            _Sweep(self, back).run(by_result.to(back.equations.device).flatten(1, -2))
            by_start = by_cell(back.adjoint, "r") / back.equations.units
            return problem.gradients(by_start, back.products.gradients(back.by_inputs))


class _Sweep:
    def __init__(self, course: Course, back: SteppingBack) -> None:
        self._course, self._back, self._comm = course, back, course.problem.comm
        self._is_algebraic = back.equations.inertia is not None
        self._span = course.times[-1] - course.start or 1.0
        self._start = back.own(back.v.duplicate())
        if course.row_weights is not None:
            back.equations.weights = course.row_weights

    def run(self, by_outputs: Tensor) -> None:
        course, back, tape = self._course, self._back, self._course.tape
        peaks = np.array(
            [float(each.abs().max().nan_to_num(math.inf, math.inf)) for each in by_outputs]
        )
        self._comm.Allreduce(MPI.IN_PLACE, peaks, MPI.MAX)
        with failing_together(self._comm):
            if not np.isfinite(peaks).all():
                time = course.times[int(peaks.argmax())]
                raise FloatingPointError(f"the gradient by the state at t = {time:g} is not finite")
        waiting = [(course.marks[at], by_outputs[at]) for at in np.flatnonzero(peaks)]
        start_matters = self._comm.allreduce(course.problem.start.requires_grad, MPI.LOR)
        start_matters |= self._is_algebraic

        def take_outputs(mark: int) -> None:
            while waiting and waiting[-1][0] == mark:
                by_cell(back.adjoint, "rw").addcmul_(waiting.pop()[1], back.equations.units)

        if waiting and waiting[-1][0] and course.has_jumped:
            with failing_together(self._comm):
                warn_user(_JUMPED)
        for number in reversed(range(waiting[-1][0] if waiting else 0)):
            step = tape[number]
            back.enter(step, forgives_start=not (number or start_matters))
            take_outputs(number + 1)
            halvings = self._halvings_for_events(step)
            self._load(step)
            if step.is_blind:
                self._retreat_finely(step, halvings)
            elif halvings:
                self._retreat_in_parts(self._start, 0.0, step.length, halvings)
            else:
                self._retreat(0.0, step.length)
        take_outputs(0)
        if self._is_algebraic:
            assert course.first is not None
            units = back.equations.units
            back.enter(tape[0] if len(tape) else _standing(course.start, units.cpu().numpy()))
            torch.div(course.first.to(units.device), back.equations.units, out=by_cell(back.v, "w"))
            back.settle(0.0, back.v, self._span)
        with failing_together(self._comm):
            if not by_cell(back.adjoint, "r").isfinite().all():
                raise FloatingPointError("there is no gradient: the adjoint has overflowed")

    def _halvings_for_events(self, step: Step) -> int:
        """Put the step's start in place if it may be cut, and return how often it must be."""
        with failing_together(self._comm):
            if step.is_long or step.is_blind:
                self._course.tape.read_start(step, self._start)
        safe, problem = safe_step(self._span), self._course.problem
        if step.is_long and has_hidden_events(problem, self._back, step, self._start, safe):
            return math.ceil(math.log2(_PARTS_OF_SAFE_STEP * step.length / safe))
        return 0

    def _load(self, step: Step) -> None:
        """Put the step's stages in place."""
        back, names, tape = self._back, self._course.problem.model.species, self._course.tape
        with failing_together(self._comm):
            if step.exhausted is not None:
                raise FloatingPointError(
                    f"there is no gradient: {names[step.exhausted]} has run out in some cell at "
                    f"t = {step.time_at(step.length):g}, where its sink ends abruptly; smooth "
                    "that, as in a / (a + K) with a K that the tolerances resolve"
                )
            if step.has_stages:
                tape.read_stages(step, back.stages)
            else:
                tape.read_start(step, back.v)
        if not step.has_stages:
            back.replay(0.0, step.length)

    def _retreat(self, clock: float, length: float) -> None:
        if self._is_algebraic and self._course.method.is_additive:
            self._back.settle(clock + length, self._back.stages[-1], self._span)
        self._back.retreat(clock, length)

    def _retreat_finely(self, step: Step, fewest: int) -> None:
        """Cut a step whose stages are in place into 2, 4, ... parts, until its adjoint settles.

        A state nearly at rest or uniform allows any step, however fast a change in it would move.
        The step is halved at least `fewest` times.
        """
        gradients = self._back.adjoint, self._back.by_inputs
        allowed = max(_SHARE * self._course.rtol, _LEAST)
        with _copies(*gradients) as before, _copies(*gradients) as rough:
            self._retreat(0.0, step.length)
            for halvings in range(max(fewest, 1), _MOST_HALVINGS + 1):
                _copy(gradients, rough)
                _copy(before, gradients)
                self._retreat_in_parts(self._start, 0.0, step.length, halvings)
                adjoint, inputs = map(_difference, before, rough, gradients)
                error = max(adjoint, inputs if halvings < _FOR_INPUTS else 0)
                if halvings == 1 and error <= allowed:  # The step as it was taken will do.
                    _copy(rough, gradients)
                if error <= _GAIN * allowed or adjoint == math.inf:  # An overflow is named later.
                    return
        with failing_together(self._comm):
            warn_user(_UNSETTLED.format(step.time_at(0.0), adjoint))

    def _retreat_in_parts(
        self, start: PETSc.Vec, clock: float, length: float, halvings: int
    ) -> None:
        back, half = self._back, length / 2
        start.copy(back.v)
        back.replay(clock, half if halvings else length, to_the_end=halvings > 0)
        if not halvings:
            self._retreat(clock, length)
            return
        with _copies(back.v) as (middle,):
            self._retreat_in_parts(middle, clock + half, half, halvings - 1)
        self._retreat_in_parts(start, clock, half, halvings - 1)


@contextlib.contextmanager
def _copies(*vecs: PETSc.Vec) -> Iterator[list[PETSc.Vec]]:
    found = [vec.copy() for vec in vecs]
    try:
        yield found
    finally:
        for vec in found:
            vec.destroy()


def _difference(before: PETSc.Vec, rough: PETSc.Vec, fine: PETSc.Vec) -> float:
    """Return how far two results of a step differ, beside their size."""
    with _copies(rough) as (difference,):
        difference.axpy(-1.0, fine)
        size = max(fine.norm(_PEAK), _DECAYED * before.norm(_PEAK))
        found = difference.norm(_PEAK)
    return found and (found / size if 0 < size < math.inf else math.inf)


def _copy(sources: Any, targets: Any) -> None:
    for source, target in zip(sources, targets, strict=True):
        source.copy(target)


def _standing(time: float, units: np.ndarray) -> Step:
    """Return a step of no length."""
    return Step((time, 0.0), 0.0, (time, time), 0, False, False, False, None, units, units)
