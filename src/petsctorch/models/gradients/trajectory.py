"""A model's states at given times, as a tensor that torch can differentiate."""

import bisect
import math
from typing import Any

import numpy as np
import torch
from mpi4py import MPI
from petsc4py import PETSc
from torch import Tensor

from petsctorch.grid.field import Field
from petsctorch.models.arguments import finite_number, positive_number, real_tensor
from petsctorch.models.gradients.method import Method
from petsctorch.models.gradients.node import followed
from petsctorch.models.gradients.problem import Problem
from petsctorch.models.gradients.sweep import Course
from petsctorch.models.gradients.tape import Tape
from petsctorch.models.pde.equations import Equations
from petsctorch.models.pde.model import PDE
from petsctorch.models.stepping.march import March
from petsctorch.models.stepping.monitors import Monitors
from petsctorch.models.stepping.schedule import checked_switch_times
from petsctorch.models.stepping.stepper import Taken
from petsctorch.models.stepping.system import by_cell
from petsctorch.models.stepping.tolerances import extremes
from petsctorch.runtime.together import failing_together, require_same

# By default so many states stay in memory, and at least so many bytes.
_STATES, _LEAST_MEMORY, _DISK = 50, 1 << 20, 1 << 31
_SOLVER_OPTIONS = ("pc_", "ksp_", "sub_", "mg_", "fieldsplit_", "redundant_", "adjoint_")
# A boundary's function is watched for its weights at so many times.
_SAMPLES = 9
_ROUNDING = 1e-13


def trajectory(
    model: PDE,
    initial: Any,
    times: Any,
    *,
    rtol: float = 1e-6,
    atol: Any = None,
    dt: float | None = None,
    max_step: float | None = None,
    switch_times: Any = None,
    memory: float | None = None,
    disk: float = _DISK,
) -> Tensor:
    """Return the states at `times`, (len(times), *grid.shape, species). Collective.

    The result is differentiable by `initial`, by the model's parameters, diffusion, capacity and
    boundary values, and by what its functions close over, such as a Module's weights. The model
    stays as it is. The backward pass is collective too. It differentiates the sum of all ranks'
    losses by this rank's tensors, so add up over ranks the gradient of one that they share.

    Args:
        initial: The state at `model.time`, in any form that the model's own `initial` takes.
        times: In ascending order, from `model.time` onwards. Steps end there.
        rtol, atol, dt, max_step, switch_times: As for `PDE.solve`.
        memory: The bytes of states that a rank keeps in memory for the backward pass; by default
            those of 50 states, or 1 MiB if that is more. The rest go to a file with no name.
        disk: Past so many bytes in that file, a step keeps one state and is taken again later.

    Raises:
        ValueError: For a method with no adjoint, unless autograd is off.
        FloatingPointError, NotConvergedError: From the backward pass, if there is no gradient.
    """
    problem = Problem("trajectory", model, initial, "initial")
    constants = {"times": times, "dt": dt, "switch_times": switch_times, "model.time": model.time}
    with failing_together(problem.comm):
        start = finite_number("time", model.time)
        times = _checked_times(times, start)
        switches = (*checked_switch_times(switch_times), *times)
        memory = None if memory is None else _bytes("memory", memory)
        disk = _bytes("disk", disk)
    require_same(problem.comm, "trajectory", times=times, memory=memory, disk=disk)
    recorder = _Recorder(problem, start, times, constants, memory, disk)
    problem.model._listener = recorder.begin
    try:
        with torch.no_grad():
            steps = {"rtol": rtol, "atol": atol, "dt": dt, "max_step": max_step}
            problem.model.solve(times[-1], switch_times=switches, **steps)  # type: ignore[arg-type]
    finally:
        recorder.end()
    with failing_together(problem.comm):
        if recorder.reached < len(times):
            raise ValueError(
                f"no step ended at t = {times[recorder.reached]:g}; options such as -ts_max_steps, "
                "-ts_max_time and -ts_exact_final_time do not apply to a trajectory"
            )
    if recorder.course is None:
        return recorder.states
    with torch.no_grad():
        problem.freeze(np.linspace(start, times[-1], _SAMPLES)[1::3].tolist())
    return followed(recorder.course, recorder.states)


class _Recorder:
    """Copies the outputs of a solve, and its steps if a gradient is wanted. All is collective."""

    def __init__(
        self,
        problem: Problem,
        start: float,
        times: list[float],
        constants: dict[str, Any],
        memory: float | None,
        disk: float,
    ) -> None:
        self._problem, self._start, self._times = problem, start, times
        self._constants, self._memory, self._disk = constants, memory, disk
        self.states = problem.state.new_empty((len(times), *problem.start.shape))
        self.reached, self.course = 0, None
        self._stages: list[PETSc.Vec] = []

    def begin(self, march: March, ts: PETSc.TS, equations: Equations, shown: Monitors) -> None:
        problem, database = self._problem, PETSc.Options(ts.getOptionsPrefix())
        self._ts, self._equations, self._is_adaptive = ts, equations, march.stepper.is_adaptive
        shown.watchers.append(self._copy_output)
        with failing_together(problem.comm):
            method = Method.of(ts) if problem.is_followed else None
            if (
                method
                and problem.model._imex
                and database.getBool("ts_arkimex_fully_implicit", False)
            ):
                raise ValueError('scheme="imex" has no adjoint with -ts_arkimex_fully_implicit')
        samples = np.linspace(self._start, self._times[-1], _SAMPLES).tolist()
        problem.look_at(equations._terms, samples, self._constants)
        tape = self._new_tape(database)
        options = {n: v for n, v in database.getAll().items() if n.startswith(_SOLVER_OPTIONS)}
        for name in filter(lambda name: name.startswith("adjoint_"), options):
            database.hasName(name)  # It has an effect, though only later.
        if method and problem.is_followed:
            rtol = ts.getTolerances()[0]
            error = min(database.getReal("snes_rtol", 1e-8), rtol or 1.0)
            known = options, rtol, error, self._times, self._start
            self.course = Course(problem, method, tape, *known, marks=[])
            march.stepper.watcher = self._add_step

    def end(self) -> None:
        """Let go of PETSc's objects, on all ranks together."""
        self._problem.model._listener = None
        for vec in self._stages:
            vec.destroy()
        for name in ("_ts", "_equations"):
            vars(self).pop(name, None)

    def _new_tape(self, database: PETSc.Options) -> Tape:
        problem, memory = self._problem, self._memory
        size = problem.comm.allreduce(problem.state.nbytes, MPI.MAX)
        memory = max(_STATES * size, _LEAST_MEMORY) if memory is None else memory
        states = database.getInt("ts_trajectory_max_cps_ram", int(memory // size))
        folder = database.getString("ts_trajectory_dirname", "") or None
        return Tape(problem.state.shape[1], max(states, 0), int(self._disk // size), folder)

    def _copy_output(self, time: float, state: Field, _: bool) -> None:
        values, course = torch.as_tensor(state.array), self.course
        if course and self._equations.inertia is not None:
            course.row_weights = self._equations.weights
            if course.first is None:
                course.first = values.flatten(0, -2).clone()
        # A step that is too short to show in a float may end at this time too.
        first, last = bisect.bisect_left(self._times, time), bisect.bisect_right(self._times, time)
        if first <= self.reached and first < last:
            self.states[first:last], self.reached = values, last
            if course:
                course.marks[first:] = [len(course.tape)] * (last - first)

    def _add_step(self, taken: Taken) -> None:
        assert self.course is not None
        tape = self.course.tape
        self._stages = self._stages or self.course.method.stages(self._ts)
        tape.rewind(taken.start)
        may_be_blind = self._is_adaptive and (not len(tape) or tape[-1].is_blind)
        is_blind = may_be_blind and self._shows_nothing(taken)
        with failing_together(self._problem.comm):
            tape.add(taken, self._stages, is_blind=is_blind)

    def _shows_nothing(self, taken: Taken) -> bool:
        """Say whether the state has stayed at rest, or uniform."""
        comm, after = self._problem.comm, by_cell(taken.after, "r")
        lowest, highest = extremes(comm, after)
        change = abs(extremes(comm, after - by_cell(taken.before, "r"))).max(axis=0)
        rounding = _ROUNDING * np.maximum(-lowest, highest)
        return bool((np.minimum(highest - lowest, change) <= rounding).all())


def _checked_times(given: Any, start: float) -> list[float]:
    times = real_tensor(given, "times")
    if times.ndim != 1 or not len(times) or not times.isfinite().all():
        raise ValueError(f"times must be a sequence of finite numbers, not {given!r}")
    if (times.diff() < 0).any() or times[0] < start:
        raise ValueError(
            f"times must ascend from the model's time, {start:g}, but are {times.tolist()}"
        )
    return times.tolist()


def _bytes(name: str, given: Any) -> float:
    return 2.0**62 if given == math.inf else positive_number(name, given, or_zero=True)
