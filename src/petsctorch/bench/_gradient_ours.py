"""petsctorch's side of `bench gradients`."""

from typing import Any

import numpy as np
import torch

import petsctorch as pt
from petsctorch.bench._gradient_problems import Problem, Solver, measured, problem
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
        if given.diffusion:
            self.model = pt.ReactionDiffusion(
                pt.Grid(self.k.shape[:2], periodic=True),
                self._reaction,
                species=len(given.initial),
                diffusion=given.diffusion,
                lengths=given.length,
                parameters={"k": self.k},
                scheme="imex" if form.startswith("imex") else "implicit",
                options=form.removeprefix("imex").removeprefix("default"),
            )

    def _reaction(self, y: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        return torch.stack(list(self._given.reaction(y.unbind(-1), k.unbind(-1))), dim=-1)

    def last_state(self, setting: float) -> torch.Tensor:
        """`setting` is the step if that is fixed, and else rtol."""
        duration = self._given.duration
        if self._given.diffusion:
            steps: dict[str, Any] = {"dt" if self._is_fixed else "rtol": setting}
            return pt.trajectory(self.model, self.y0, [duration], **steps)[0]
        options = {"parameters": {"k": self.k}, "rtol": setting}
        return pt.integrate_cells(self._reaction, self.y0, duration, **options)

    def gradient(self, setting: float) -> np.ndarray:
        (found,) = torch.autograd.grad(self.last_state(setting).square().mean(), self.k)
        return found.movedim(-1, 0).numpy()

    @torch.no_grad()
    def forward(self, rtol: float) -> None:
        self.model.state.array = self.y0
        self.model.solve(self._given.duration, rtol=rtol)
        self.model.time = 0.0


def solver(given: Problem, form: str) -> Solver:
    return _Ours(given, form).gradient


def save_reference(name: str, n: int, form: str, rtol: float, path: str) -> None:
    np.save(path, solver(problem(name, n), form)(rtol))


def race(name: str, n: int, form: str, **goal: Any) -> dict[str, Any]:
    return measured(solver(problem(name, n), form), **goal)


def cost(name: str, n: int, form: str, rounds: int) -> dict[str, Any]:
    """Time a plain solve, and the loss with its gradient, at the default tolerance."""
    ours = _Ours(problem(name, n), form)
    rivals = {"forward": lambda: ours.forward(1e-6), "both": lambda: ours.gradient(1e-6)}
    forward, both = time_in_turn(rivals, rounds=rounds).values()
    return {"forward_seconds": forward, "gradient_seconds": both, "forward_solves": both / forward}
