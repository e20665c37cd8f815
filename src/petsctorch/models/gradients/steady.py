"""A model's steady state, as a tensor that torch can differentiate."""

from typing import Any

import torch
from torch import Tensor

from petsctorch.models.gradients.node import followed
from petsctorch.models.gradients.problem import Problem
from petsctorch.models.gradients.steady_adjoint import Rest
from petsctorch.models.pde.model import PDE


def steady_state(model: PDE, guess: Any, *, rtol: float = 1e-10) -> Tensor:
    """Return the state at which the rate is 0, (*grid.shape, species). Collective.

    It is differentiable as a `trajectory` is, by one transposed solve, and the model stays as it
    is. The gradient by `guess` is 0, but for what the result keeps of it: masked cells, and totals
    that the rate conserves.

    Args:
        guess: In any form that the model's `initial` takes.
        rtol: As for `PDE.solve_steady`, and for the transposed solve's residual.

    Raises:
        NotConvergedError: On all ranks, from either pass.
        FloatingPointError: From the backward pass, if there is no gradient.
    """
    problem = Problem("steady_state", model, guess, "guess")
    problem.name_constants({"model.time": model.time})
    twin = problem.model
    with torch.no_grad():
        with problem.watching(twin._equations()._terms, [twin.time]):
            twin.solve_steady(rtol=rtol)
        state = problem.state.view(problem.start.shape).clone()
        if not problem.is_followed:
            return state
        problem.freeze([twin.time])
    return followed(Rest(problem, problem.start.detach().flatten(0, -2).clone(), rtol), state)
