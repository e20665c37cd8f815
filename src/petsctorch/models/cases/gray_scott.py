"""Gray-Scott: spots that divide until they fill a periodic square."""

import math
from typing import Any

import torch

from petsctorch.grid.grid import Grid
from petsctorch.models.reaction_diffusion import ReactionDiffusion

CELLS, END_TIME, TOLERANCE = 128, 5000.0, 1e-6
LENGTH, DIFFUSION, FEED, DECAY = 2.5, (8e-5, 4e-5), 0.024, 0.084
# Tighter solves would not change the result within the error of a step.
OPTIONS = {"snes_rtol": 1e-4, "ksp_rtol": 1e-3}


def reaction(y: torch.Tensor) -> torch.Tensor:
    u, v = y.unbind(-1)
    growth = u * v * v
    return torch.stack([FEED * (1 - u) - growth, growth - DECAY * v], dim=-1)


def initial(x: torch.Tensor) -> torch.Tensor:
    inside = ((x >= 1) & (x <= 1.5)).all(dim=-1)
    v = inside * torch.sin(4 * math.pi * x).square().prod(dim=-1) / 4
    return torch.stack([1 - 2 * v, v], dim=-1)


def build(cells: int, options: Any = OPTIONS, **model_options: Any) -> ReactionDiffusion:
    """Return the model on `cells`² points. Collective."""
    return ReactionDiffusion(
        Grid((cells, cells), periodic=True),
        reaction,
        species=("u", "v"),
        diffusion=DIFFUSION,
        initial=initial,
        lengths=LENGTH,
        options=options,
        **model_options,
    )
