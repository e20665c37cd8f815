"""petsctorch's side of `bench gradients`."""

from functools import partial
from typing import Any

import numpy as np
import torch

import petsctorch as pt
from petsctorch.bench._gradient_problems import Problem, Solver, measured, problem
from petsctorch.bench._peak import peak_growth
from petsctorch.bench._refusal import require_real_petsc
from petsctorch.bench._timing import time_in_turn


class _Ours:
    def __init__(self, given: Problem, form: str) -> None:
        require_real_petsc("bench gradients")
        torch.set_num_threads(1)
        self._given, self._is_fixed = given, "-ts_adapt_type none" in form
        self.y0, self.k = (
            torch.tensor(np.moveaxis(a, 0, -1).copy()) for a in (given.initial, given.k)
        )
        self.k.requires_grad_()
        self.duration = given.duration
        if given.diffusion:
            self.model = pt.ReactionDiffusion(
                pt.Grid(self.k.shape[:2], periodic=True),
                self._reaction,
                species=len(given.initial),
                diffusion=given.diffusion,
                lengths=given.length,
                parameters={"k": self.k},
                options=form,
            )

    def _reaction(self, y: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        return torch.stack(list(self._given.reaction(y.unbind(-1), k.unbind(-1))), dim=-1)

    def _steps(self, setting: float) -> dict[str, Any]:
        return {"dt" if self._is_fixed else "rtol": setting}

    def last_state(self, setting: float) -> torch.Tensor:
        """`setting` is the step if that is fixed, and else rtol."""
        if self._given.diffusion:
            return pt.trajectory(self.model, self.y0, [self.duration], **self._steps(setting))[0]
        options: dict[str, Any] = {"parameters": {"k": self.k}, "rtol": setting}
        return pt.integrate_cells(self._reaction, self.y0, self.duration, **options)

    def gradient(self, setting: float) -> np.ndarray:
        (found,) = torch.autograd.grad(self.last_state(setting).square().mean(), self.k)
        return found.movedim(-1, 0).numpy()

    @torch.no_grad()
    def forward(self, setting: float) -> None:
        self.model.state.array = self.y0
        self.model.solve(self.duration, **self._steps(setting))
        self.model.time, self.model.step_size = 0.0, None


def solver(given: Problem, form: str) -> Solver:
    return _Ours(given, form).gradient


def save_reference(name: str, n: int, form: str, rtol: float, path: str) -> None:
    np.save(path, solver(problem(name, n), form)(rtol))


def race(name: str, n: int, form: str, **goal: Any) -> dict[str, Any]:
    gradient = solver(problem(name, n), form)
    gradient(goal["setting"])  # This compiles.
    return measured(gradient, **goal)


def cost(name: str, n: int, form: str, rounds: int) -> dict[str, Any]:
    """Time a plain solve, and the loss with its gradient, at the default tolerance."""
    ours = _Ours(problem(name, n), form)
    ours.duration /= 2
    rivals = {"forward": lambda: ours.forward(1e-6), "both": lambda: ours.gradient(1e-6)}
    forward, both = time_in_turn(rivals, rounds=rounds).values()
    return {"forward_seconds": forward, "gradient_seconds": both, "forward_solves": both / forward}


def memory(name: str, n: int, form: str, steps: int) -> dict[str, Any]:
    """Return the peak memory of a plain solve and of a gradient, in states, for fixed steps."""
    ours, step = _Ours(problem(name, n), form), 0.02
    ours.duration = 2 * step
    ours.forward(step)
    ours.gradient(step)
    solve = peak_growth(partial(ours.forward, step))  # It does not grow with the steps.
    ours.duration = steps * step
    gradient = peak_growth(partial(ours.gradient, step))
    return {"solve_states": solve / ours.y0.nbytes, "gradient_states": gradient / ours.y0.nbytes}
