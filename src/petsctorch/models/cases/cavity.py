"""A square cavity under a sliding lid, whose walls grow warmer from left to right.

Units are the cavity's width and the viscous time, so the lid's speed is the Reynolds number. The
points are vertices, the outermost on the walls, whose rows are written by hand.
"""

import math
from typing import Any

import torch

from petsctorch.grid.grid import Grid
from petsctorch.models.pde.model import PDE
from petsctorch.models.pde.operators import Operators

CELLS, END_TIME, TOLERANCE = 129, math.inf, 1e-4
PARAMETERS = {"lid": 100.0, "grashof": 1e3, "prandtl": 1.0}


def rate(
    y: torch.Tensor, d: Operators, x: torch.Tensor, lid: Any, grashof: Any, prandtl: Any
) -> torch.Tensor:
    stream, vorticity, temperature = y.unbind(-1)
    u, v, h = d.gradient(stream, "y"), -d.gradient(stream, "x"), d.spacing[..., 0]

    def carried(a: torch.Tensor) -> torch.Tensor:
        return u * d.gradient(a, "x") + v * d.gradient(a, "y")

    buoyancy = grashof * d.gradient(temperature, "x")
    rows = [
        d.laplacian(stream) + vorticity,
        d.laplacian(vorticity) - carried(vorticity) + buoyancy,
        d.laplacian(temperature) / prandtl - carried(temperature),
    ]
    for is_wall, inwards, speed in (
        (x[..., 1] < h / 2, (0, 1), 0),
        (x[..., 1] > 1 - h / 2, (0, -1), lid),
        (x[..., 0] < h / 2, (1, 0), 0),
        (x[..., 0] > 1 - h / 2, (-1, 0), 0),
    ):
        no_slip = -2 * (d.shift(stream, inwards) / h + speed) / h  # Thom's formula
        wall = [-stream, no_slip - vorticity, x[..., 0] - temperature]
        rows = [own.where(is_wall, row) for own, row in zip(wall, rows, strict=True)]
    return torch.stack(rows, dim=-1)


def build(cells: int, **model_options: Any) -> PDE:
    """Return the model on `cells`² vertices. Collective."""
    h = 1 / max(cells - 1, 1)

    def capacity(x: torch.Tensor) -> torch.Tensor:
        is_inside = ((x > h / 2) & (x < 1 - h / 2)).all(dim=-1, keepdim=True)
        return is_inside * x.new_tensor([0, 1, 1])

    return PDE(
        Grid((cells, cells)),
        rate,
        species=("stream", "vorticity", "temperature"),
        origin=-h / 2,
        lengths=1 + h,
        capacity=capacity,
        parameters=PARAMETERS,
        **model_options,
    )
