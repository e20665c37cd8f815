"""A model's states at given times, as a tensor that torch can differentiate."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from petsctorch.models.arguments import finite_number, positive_number, real_tensor
from petsctorch.models.gradients.node import followed
from petsctorch.models.gradients.problem import Problem
from petsctorch.models.gradients.recorder import AGREEMENT, USUAL_RTOL, Recorder
from petsctorch.models.pde.model import PDE
from petsctorch.models.stepping.schedule import checked_switch_times
from petsctorch.runtime.together import failing_together, require_same

# A boundary's function is tried at so many times, for its weights and for a change in it.
_SAMPLES = 9


def trajectory(
    model: PDE,
    initial: Any,
    times: Any,
    *,
    rtol: float = USUAL_RTOL,
    atol: Any = None,
    dt: float | None = None,
    max_step: float | None = None,
    switch_times: Any = None,
    memory: float | None = None,
    disk: float | None = None,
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
            those of 25 states, or 1 MiB if that is more. The rest go to a file with no name.
        disk: Past so many bytes in that file, a step keeps one state and is taken again later.
            By default 2 GiB, or 256 MiB for an explicit method.

    Raises:
        ValueError: For a method with no adjoint, unless autograd is off.
        FloatingPointError, NotConvergedError: From the backward pass, if there is no gradient.
    """
    problem = Problem("trajectory", model, initial, "initial")
    steps: dict[str, Any] = {"rtol": rtol, "atol": atol, "dt": dt, "max_step": max_step}
    constants = {"times": times, "switch_times": switch_times, "model.time": model.time}
    problem.name_constants(constants | steps)
    with failing_together(problem.comm):
        start = finite_number("time", model.time)
        times = _checked_times(times, start)
        if positive_number("rtol", rtol) <= USUAL_RTOL:
            problem.model._default_options = {"snes_rtol": AGREEMENT, **model._default_options}
        steps["switch_times"] = (*checked_switch_times(switch_times), *times)
        memory, disk = _bytes("memory", memory), _bytes("disk", disk)
    require_same(problem.comm, "trajectory", times=times, memory=memory, disk=disk)
    samples = np.linspace(start, times[-1], _SAMPLES).tolist()
    recorder = Recorder(problem, times, samples, memory, disk)
    with torch.no_grad():
        try:
            problem.model._listener = recorder.listening
            problem.model.solve(times[-1], **steps)
            if problem.is_followed and recorder.course is None:  # A weight showed only on the way.
                problem.restart()
                problem.model.solve(times[-1], **steps)
        finally:
            problem.model._listener = None
        if recorder.course is None:
            return recorder.states
        problem.freeze(samples[1::3])
    return followed(recorder.course, recorder.states)


def _checked_times(given: Any, start: float) -> list[float]:
    times = real_tensor(given, "times")
    if times.ndim != 1 or not len(times) or not times.isfinite().all():
        raise ValueError(f"times must be a sequence of finite numbers, not {given!r}")
    if (times.diff() < 0).any() or times[0] < start:
        raise ValueError(
            f"times must ascend from the model's time, {start:g}, but are {times.tolist()}"
        )
    return times.tolist()


def _bytes(name: str, given: Any) -> float | None:
    return given if given in (None, math.inf) else positive_number(name, given, or_zero=True)
