"""Cahn-Hilliard: a mixture separates into two phases, whose domains then coarsen."""

from typing import Any

import torch

from petsctorch.grid.grid import Grid
from petsctorch.models.pde.model import PDE
from petsctorch.models.pde.operators import Operators

CELLS, END_TIME, TOLERANCE = 128, 0.1, 1e-3
# An interface is about 4 √KAPPA wide.
KAPPA = 1e-3


def rate(c: torch.Tensor, d: Operators) -> torch.Tensor:
    return d.laplacian(c**3 - c - KAPPA * d.laplacian(c))


def noise(x: torch.Tensor) -> torch.Tensor:
    """A function of the place alone is the same on any number of ranks."""
    return 0.2 * (1e3 * torch.sin(1e4 * x[..., 0] + 1e5 * x[..., 1] ** 2) % 1) - 0.1


def build(cells: int, **model_options: Any) -> PDE:
    """Return the model on `cells`² points. Collective."""
    grid = Grid((cells, cells), periodic=True)
    return PDE(grid, rate, species=("c",), initial=noise, **model_options)
