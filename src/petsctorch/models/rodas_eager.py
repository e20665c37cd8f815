"""Rodas4 in batched torch calls, for any device and any reaction."""

import torch

from petsctorch import kernels
from petsctorch.models import rodas
from petsctorch.models.pointwise import Inputs, Pointwise
from petsctorch.models.rodas import Outcome, Task


def bytes_per_cell(species: int) -> int:
    """Return the working memory of a cell, with room for the reaction's own temporaries."""
    return 8 * (6 * species**2 + 40 * species + 40)


def _norm(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (values / scale).square().mean(dim=1).sqrt()


def _attempt(
    function: Pointwise,
    y: torch.Tensor,
    t: torch.Tensor,
    h: torch.Tensor,
    inputs: Inputs,
    linearised: tuple[torch.Tensor, ...],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the state after a step of (cells,) sizes `h`, and its error estimate."""
    rates, jacobian, by_time = linearised
    step = h[:, None]
    matrix = jacobian.neg_()
    matrix.diagonal(dim1=1, dim2=2).add_(1 / (rodas.GAMMA * step))
    # A singular block gives infinities, which only reject its own cell's step.
    factors, pivots, _ = kernels.lu_factor_ex(matrix)
    stages: list[torch.Tensor] = []
    for stage in range(rodas.STAGES):
        argument, history = y.clone(), torch.zeros_like(y)
        for earlier, increment in enumerate(stages):
            argument += rodas.A[stage, earlier] * increment
            history += rodas.C[stage, earlier] * increment
        if stage:
            rates = function.rates(argument, t + rodas.NODES[stage] * h, inputs)
        right = rates + history / step + rodas.DRIFT[stage] * step * by_time
        stages.append(kernels.lu_solve(factors, pivots, right[..., None])[..., 0])
    return argument + stages[-1], stages[-1]


def advance(
    function: Pointwise, state: torch.Tensor, inputs: Inputs, task: Task
) -> tuple[torch.Tensor, torch.Tensor]:
    """Advance the (cells, n) `state` in place; return each cell's outcome and elapsed time.

    Cells leave the batch as they finish, so a few stiff ones cost the rest nothing.
    """
    atol = torch.from_numpy(task.atol).to(state)
    outcomes = torch.full((len(state),), Outcome.TOO_MANY_STEPS, device=state.device)
    elapsed = torch.zeros_like(state[:, 0])
    active = torch.arange(len(state), device=state.device)
    h = None
    most_growth = torch.full_like(elapsed, rodas.MOST_GROWTH)
    for _ in range(task.max_steps):
        y, done = state[active], elapsed[active]
        own_inputs = {name: tensor[active] for name, tensor in inputs.items()}
        linearised = function.linearised(y, task.start_time + done, own_inputs)
        finite = (y + linearised[0]).isfinite().all(dim=1)
        if h is None:
            scale = atol + task.rtol * y.abs()
            h = rodas.FIRST_CHANGE * _norm(y, scale).clamp(min=1) / _norm(linearised[0], scale)
        is_last = h >= task.duration - done
        h = torch.where(is_last, task.duration - done, h)
        stuck = done + h == done

        new, estimate = _attempt(function, y, task.start_time + done, h, own_inputs, linearised)
        error = _norm(estimate, atol + task.rtol * torch.maximum(y.abs(), new.abs()))
        accepted = (error <= 1) & new.isfinite().all(dim=1) & finite & ~stuck
        state[active] = torch.where(accepted[:, None], new, y)
        elapsed[active] = torch.where(accepted, done + h, done)
        change = (rodas.SAFETY / error.sqrt().sqrt()).nan_to_num(0).clamp(min=rodas.MOST_SHRINK)
        h = h * torch.minimum(change, torch.where(accepted, most_growth, rodas.SAFETY))
        most_growth = torch.where(accepted, rodas.MOST_GROWTH, torch.ones_like(h))

        finished = accepted & is_last
        outcomes[active[finished]] = Outcome.FINISHED
        outcomes[active[stuck]] = Outcome.STEP_TOO_SMALL
        outcomes[active[~finite]] = Outcome.NOT_FINITE
        going = finite & ~(finished | stuck)
        active, h, most_growth = active[going], h[going], most_growth[going]
        if len(active) == 0:
            break
    return outcomes, elapsed
