"""The backward pass of a trajectory: from its last output to its start, step by step."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from mpi4py import MPI
from petsc4py import PETSc
from torch import Tensor

from petsctorch.bridge.streams import one_stream
from petsctorch.grid.communicators import free_dropped_objects
from petsctorch.models.gradients.method import Method
from petsctorch.models.gradients.problem import Problem
from petsctorch.models.gradients.stepping_back import SteppingBack
from petsctorch.models.gradients.tape import Step, Tape
from petsctorch.models.stepping.interrupts import interrupts_as_faults
from petsctorch.models.stepping.system import by_cell
from petsctorch.runtime.gradients import warn_user
from petsctorch.runtime.together import failing_together, require_same
from petsctorch.solvers.database import with_defaults
from petsctorch.solvers.stencil_system import NotConvergedError, transposable

_PEAK = PETSc.NormType.INFINITY
# Halvings of a blind step: at most, and for the sake of the inputs, whose gradient may be rounding.
_MOST_HALVINGS, _FOR_INPUTS = 40, 6
# The error of a blind step's adjoint, over `rtol`; and the least that the solves can show.
_SHARE, _LEAST = 10.0, 1e-10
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
            self._load(step)
            if step.is_blind:
                tape.read(step, [self._start])
                self._retreat_in_parts(self._start, 0.0, step.length, 0)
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

    def _load(self, step: Step) -> None:
        """Put the step's stages in place."""
        back, names = self._back, self._course.problem.model.species
        with failing_together(self._comm):
            if step.exhausted is not None:
                raise FloatingPointError(
                    f"there is no gradient: {names[step.exhausted]} has run out in some cell at "
                    f"t = {step.time_at(step.length):g}, where its sink ends abruptly; smooth "
                    "that, as in a / (a + K) with a K that the tolerances resolve"
                )
            self._course.tape.read(step, back.stages if step.has_stages else [back.v])
        if not step.has_stages:
            back.replay(0.0, step.length)

    def _retreat(self, clock: float, length: float) -> None:
        if self._is_algebraic and self._course.method.is_additive:
            self._back.settle(clock + length, self._back.stages[-1], self._span)
        self._back.retreat(clock, length)

    def _retreat_in_parts(self, start: PETSc.Vec, clock: float, length: float, depth: int) -> None:
        """Halve a step whose stages are in place, until its adjoint agrees with its halves'.

        A state at rest or uniform allows any step, however fast a change in it would move.
        """
        back, half = self._back, length / 2
        gradients = back.adjoint, back.by_inputs
        with contextlib.ExitStack() as stack:

            def copies(*vecs: PETSc.Vec) -> list[PETSc.Vec]:
                found = [vec.copy() for vec in vecs]
                for vec in found:
                    stack.callback(vec.destroy)
                return found

            def replay(state: PETSc.Vec, at: float) -> None:
                state.copy(back.v)
                back.replay(at, half)

            before = copies(*gradients)
            self._retreat(clock, length)
            whole = copies(*gradients)
            _copy(before, gradients)
            replay(start, clock)
            (middle,) = copies(back.v)
            halves = (middle, clock + half), (start, clock)
            for state, at in halves:
                replay(state, at)
                self._retreat(at, half)
            allowed, agrees = max(_SHARE * self._course.rtol, _LEAST), []
            for old, rough, fine in zip(before, whole, gradients, strict=True):
                size = max(old.norm(_PEAK), fine.norm(_PEAK))
                fine.axpy(-1.0, rough)
                agrees.append(fine.norm(_PEAK) <= allowed * size < math.inf)
            if (agrees[0] and (agrees[1] or depth >= _FOR_INPUTS)) or depth == _MOST_HALVINGS:
                _copy(whole, gradients)
                return
            _copy(before, gradients)
            for vec in (*before, *whole):
                vec.destroy()
            for state, at in halves:
                replay(state, at)
                self._retreat_in_parts(state, at, half, depth + 1)


def _copy(sources: Any, targets: Any) -> None:
    for source, target in zip(sources, targets, strict=True):
        source.copy(target)


def _standing(time: float, units: np.ndarray) -> Step:
    """Return a step of no length."""
    return Step((time, 0.0), 0.0, (time, time), 0, False, False, None, units, units)
