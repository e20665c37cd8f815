"""torchdiffeq's side of `bench gradients`.

Its implicit methods keep a dense matrix of all unknowns, which is too large here. Its own adjoint
runs diffusion backwards in time, which blows up, so autograd goes through the steps. Those are
fixed, since its error control breaks down on Robertson's problem.
"""

import math
import time
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from torchdiffeq import odeint

from petsctorch.bench._gradient_problems import Problem, Solver, measured, problem

# Autograd's memory of more fixed steps than this would take gigabytes.
_STEPS_BETWEEN_CHECKPOINTS = 500


def _around(y: torch.Tensor) -> torch.Tensor:
    total = y * -4
    for axis in (1, 2):
        last = y.shape[axis] - 1
        for target, source, length in ((1, 0, last), (0, 1, last), (0, last, 1), (last, 0, 1)):
            total.narrow(axis, target, length).add_(y.narrow(axis, source, length))
    return total


class _Laplacian(torch.autograd.Function):
    """It is its own transpose, and saves nothing."""

    @staticmethod
    def forward(context: Any, y: torch.Tensor) -> torch.Tensor:
        return _around(y)

    @staticmethod
    def backward(context: Any, weights: torch.Tensor) -> torch.Tensor:
        return _around(weights)


def solver(given: Problem, form: str, patience: float = math.inf) -> Solver:
    """`form` names a method with fixed steps. A forward pass may take `patience` seconds."""
    torch.set_num_threads(1)
    y0, couplings = torch.tensor(given.initial), torch.tensor(given.couplings)
    k = torch.tensor(given.k, requires_grad=True)

    def gradient(step: float) -> np.ndarray:
        parameters, began = k.unbind(), time.process_time()
        parts = math.ceil(given.duration / step / _STEPS_BETWEEN_CHECKPOINTS)
        span = y0.new_tensor([0, given.duration / parts])

        def rates(t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            reacted = torch.stack(list(given.reaction(y.unbind(), parameters)))
            return reacted.addcmul(couplings, _Laplacian.apply(y)) if given.diffusion else reacted

        def advanced(y: torch.Tensor) -> torch.Tensor:
            return odeint(rates, y, span, method=form, options={"step_size": step})[1]

        y = y0
        for done in range(1, parts + 1):
            y = checkpoint(advanced, y, use_reentrant=False) if parts > 1 else advanced(y)
            if (spent := time.process_time() - began) > patience:
                raise TimeoutError(
                    f"its forward pass alone would take {spent * parts / done:.0f} s"
                )
        return torch.autograd.grad(y.square().mean(), k)[0].numpy()

    return gradient


def race(name: str, n: int, form: str, patience: float, **goal: Any) -> dict[str, Any]:
    try:
        return measured(solver(problem(name, n), form, patience), **goal)
    except TimeoutError as error:
        return {"note": str(error)}
