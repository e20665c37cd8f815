"""A square cavity under a sliding lid, with one warm wall, in velocity and vorticity.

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
# Central differences defeat Multigrid's default smoothers on its coarse levels. LU would step in.
FINE_CELLS, FINE_OPTIONS = 100, "-pc_python_type petsctorch.Multigrid -pc_torch_smoother ilu"


def rate(
    y: torch.Tensor, d: Operators, x: torch.Tensor, lid: Any, grashof: Any, prandtl: Any
) -> torch.Tensor:
    h, (u, v, omega, heat) = d.spacing[..., 0], y.unbind(-1)

    def east(a: torch.Tensor, n: int = 1) -> torch.Tensor:
        return d.shift(a, (n, 0))

    def north(a: torch.Tensor, n: int = 1) -> torch.Tensor:
        return d.shift(a, (0, n))

    def carried(a: torch.Tensor) -> torch.Tensor:
        return d.gradient(u * a, "x") + d.gradient(v * a, "y")

    rows = torch.stack(
        [
            d.laplacian(u) + d.gradient(omega, "y"),
            d.laplacian(v) - d.gradient(omega, "x"),
            d.laplacian(omega) - carried(omega) + grashof * d.gradient(heat, "x"),
            d.laplacian(heat) / prandtl - carried(heat),
        ],
        dim=-1,
    )
    # A wall's vorticity is the shear half a cell away, extrapolated.
    for is_wall, speed, shear, inner, wall_heat in (
        (x[..., 1] < h / 2, 0, u - north(u), north(omega), north(heat)),
        (x[..., 1] > 1 - h / 2, lid, north(u, -1) - u, north(omega, -1), north(heat, -1)),
        (x[..., 0] < h / 2, 0, east(v) - v, east(omega), 0),
        (x[..., 0] > 1 - h / 2, 0, v - east(v, -1), east(omega, -1), 1),
    ):
        wall = torch.stack([speed - u, -v, 2 * shear / h - inner - omega, wall_heat - heat], dim=-1)
        rows = wall.where(is_wall[..., None], rows)
    return rows


def build(cells: int, **model_options: Any) -> PDE:
    """Return the model on `cells`² vertices. Collective."""
    h = 1 / max(cells - 1, 1)
    model_options.setdefault("options", FINE_OPTIONS if cells >= FINE_CELLS else None)

    def capacity(x: torch.Tensor) -> torch.Tensor:
        is_inside = ((x > h / 2) & (x < 1 - h / 2)).all(dim=-1, keepdim=True)
        return is_inside * x.new_tensor([0, 0, 1, 1])

    return PDE(
        Grid((cells, cells)),
        rate,
        species=("u", "v", "vorticity", "temperature"),
        origin=-h / 2,
        lengths=1 + h,
        capacity=capacity,
        parameters=PARAMETERS,
        **model_options,
    )
