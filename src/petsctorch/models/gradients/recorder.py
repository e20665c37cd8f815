"""Listen to a model's solve, and keep its outputs and what its adjoint needs."""

import bisect
import contextlib
import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.grid.field import Field
from petsctorch.models.gradients.hidden_events import depends_on_time
from petsctorch.models.gradients.method import Method
from petsctorch.models.gradients.problem import Problem
from petsctorch.models.gradients.stability import Stability
from petsctorch.models.gradients.sweep import Course
from petsctorch.models.gradients.tape import Tape
from petsctorch.models.gradients.thresholds import Thresholds
from petsctorch.models.pde.equations import Equations
from petsctorch.models.stepping.forcing import safe_step
from petsctorch.models.stepping.monitors import Monitors
from petsctorch.models.stepping.stepper import Stepper, Taken
from petsctorch.models.stepping.system import by_cell
from petsctorch.models.stepping.tolerances import extremes
from petsctorch.runtime.together import failing_together, lowest_rank

# By default so many states stay in memory, and at least so many bytes.
_STATES, _LEAST_MEMORY = 25, 1 << 20
# An explicit step is taken again about as fast as its stages go through a large file.
_DISK, _DISK_IF_EXPLICIT = 1 << 31, 1 << 28
_SOLVER_OPTIONS = ("pc_", "ksp_", "sub_", "mg_", "fieldsplit_", "redundant_", "adjoint_")
# Changes in the state are faint below a share of it: at most, and over `rtol`.
_ROUNDING, _FAINT, _FAINT_OVER_RTOL = 1e-12, 1e-2, 1e4
# A shorter step, beside the time to the next output, misses only modes that have died by then.
_LONG = 0.05
# Up to the default tolerance the solves leave no more than this, which is how far ranks may differ.
AGREEMENT, USUAL_RTOL = 1e-9, 1e-6


class Recorder:
    """All is collective.

    Args:
        times: Those of the outputs.
        samples: Some times across the solve, from its start.
        memory, disk: As for `trajectory`.

    Attributes:
        states: The outputs, (len(times), *grid.shape, species).
        course: The steps, if a gradient was wanted as the solve began.
    """

    def __init__(
        self,
        problem: Problem,
        times: list[float],
        samples: list[float],
        memory: float | None,
        disk: float | None,
    ) -> None:
        self._problem, self._times, self._samples = problem, times, samples
        self._memory, self._disk = memory, disk
        self.states = problem.state.new_empty((len(times), *problem.start.shape))
        self.course: Course | None = None

    @contextlib.contextmanager
    def listening(
        self, stepper: Stepper, ts: PETSc.TS, equations: Equations, shown: Monitors
    ) -> Iterator[None]:
        problem, database = self._problem, PETSc.Options(ts.getOptionsPrefix())
        with failing_together(problem.comm):
            if (ending := database.getString("ts_exact_final_time").lower()) != "matchstep":
                raise ValueError(f"-ts_exact_final_time {ending} does not apply to a trajectory")
            method = Method.of(ts) if problem.may_follow else None
            if problem.model._imex and database.getBool("ts_arkimex_fully_implicit", False):
                raise ValueError('scheme="imex" has no adjoint with -ts_arkimex_fully_implicit')
        self._ts, self._equations, self._is_adaptive = ts, equations, stepper.is_adaptive
        self._stages: list[PETSc.Vec] = []
        self._reached, tape = 0, self._new_tape(database)
        options = {n: v for n, v in database.getAll().items() if n.startswith(_SOLVER_OPTIONS)}
        for name in filter(lambda name: name.startswith("adjoint_"), options):
            database.hasName(name)  # It has an effect, though only later.
        is_watched = stepper.is_adaptive and depends_on_time(equations._terms)
        span = self._times[-1] - self._samples[0]
        self._longest = 1.1 * safe_step(span) if is_watched else math.inf
        watchers = len(shown.watchers)
        shown.watchers.append(self._copy_output)
        is_split = problem.model._imex and equations._terms.reaction is not None
        if stepper.is_adaptive and (is_split or ts.getType() == "rk"):
            shown.watchers.append(
                partial(_limit, stepper, stepper.max_step, Stability(ts, equations))
            )
        try:
            with problem.watching(equations._terms, self._samples):
                if method and problem.is_followed:
                    rtol = ts.getTolerances()[0] or USUAL_RTOL
                    self._faint = min(_FAINT, _FAINT_OVER_RTOL * rtol)
                    self._moved, self._shown = np.zeros(problem.state.shape[1]), 0.0
                    usual = AGREEMENT * max(rtol / USUAL_RTOL, 1) ** 2.5
                    error = min(database.getReal("snes_rtol", usual), rtol)
                    known = options, rtol, error, self._times, self._samples[0]
                    self.course, stepper.watcher = Course(problem, method, tape, *known), self._add
                    with failing_together(problem.comm):
                        self._thresholds = Thresholds(problem.terms, problem.state, problem.names)
                yield
        finally:  # All ranks let go of PETSc's objects together.
            for vec in self._stages:
                vec.destroy()
            del self._ts, self._equations, shown.watchers[watchers:]
        with failing_together(problem.comm):
            if self._reached < len(self._times):
                raise ValueError(
                    f"no step ended at t = {self._times[self._reached]:g}; options such as "
                    "-ts_max_steps and -ts_max_time do not apply to a trajectory"
                )
            has_jumped = self.course is not None and self._thresholds.has_jumped()
        if self.course:
            self.course.has_jumped = lowest_rank(problem.comm, has_jumped) is not None

    def _new_tape(self, database: PETSc.Options) -> Tape:
        problem, memory = self._problem, self._memory
        size = problem.comm.allreduce(problem.state.nbytes, MPI.MAX)
        memory = max(_STATES * size, _LEAST_MEMORY) if memory is None else memory
        states = database.getInt("ts_trajectory_max_cps_ram", int(min(memory / size, 2**31 - 1)))
        folder = database.getString("ts_trajectory_dirname", "") or None
        usual = _DISK_IF_EXPLICIT if self._ts.getType() == "rk" else _DISK
        disk = usual if self._disk is None else self._disk
        return Tape(problem.state.shape[1], max(states, 0), disk / size, folder)

    def _copy_output(self, time: float, state: Field, _: bool) -> None:
        values, course = torch.as_tensor(state.array), self.course
        if course and self._equations.inertia is not None:
            course.row_weights = self._equations.weights
            if course.first is None:
                course.first = values.flatten(0, -2).clone()
        # A step that is too short to show in a float may end at this time too.
        first, last = bisect.bisect_left(self._times, time), bisect.bisect_right(self._times, time)
        if first <= self._reached and first < last:
            self.states[first:last], self._reached = values, last
            if course:
                course.marks[first:] = [len(course.tape)] * (last - first)

    def _add(self, taken: Taken) -> None:
        assert self.course is not None
        tape = self.course.tape
        self._stages = self._stages or self.course.method.stages(self._ts)
        tape.rewind(taken.start)
        may_be_blind = self._is_adaptive and self._shown <= self._faint
        is_blind = may_be_blind and self._shows_too_little(taken)
        with failing_together(self._problem.comm):
            tape.add(taken, self._stages, is_blind=is_blind, is_long=taken.length > self._longest)
            if self._thresholds.is_watching:
                step, before, after = (
                    tape[-1],
                    by_cell(taken.before, "r"),
                    by_cell(taken.after, "r"),
                )
                times = step.time_at(0.0), step.time_at(step.length)
                self._thresholds.observe(times, before, after, self._equations.units)

    def _shows_too_little(self, taken: Taken) -> bool:
        """Say whether each species has stayed at rest or uniform, or nearly so for a long step.

        The error control follows a change only to `rtol` over that change's share of the state.
        """
        comm, after = self._problem.comm, by_cell(taken.after, "r")
        lowest, highest = extremes(comm, after)
        change = abs(extremes(comm, after - by_cell(taken.before, "r"))).max(axis=0)
        sizes = np.maximum(np.maximum(-lowest, highest), np.finfo(float).tiny)
        self._moved += np.minimum(change, sizes) / sizes
        self._shown = max(self._shown, np.minimum((highest - lowest) / sizes, self._moved).max())
        start = float(taken.start)
        output = self._times[min(bisect.bisect_right(self._times, start), len(self._times) - 1)]
        is_long = taken.length >= _LONG * (output - start)
        return self._shown <= (self._faint if is_long else _ROUNDING)


def _limit(stepper: Stepper, most: float, stability: Stability, time: float, *_: object) -> None:
    stepper.max_step = min(most, stability.longest_step(time))
