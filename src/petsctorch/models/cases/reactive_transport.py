"""A plume in an aquifer, which microbes degrade where it meets oxygen.

An illustration, not a calibrated site. Units are metres, days, and mol/m³.
"""

import math
from typing import Any

import torch

from petsctorch.grid.grid import Grid
from petsctorch.models.boundaries import Dirichlet, Neumann
from petsctorch.models.pde.model import PDE
from petsctorch.models.pde.operators import Operators

CELLS, END_TIME, TOLERANCE = 128, 200.0, 1e-3
LENGTHS, POROSITY, DISPERSION, DEGRADATION, OXYGEN = (100.0, 50.0), 0.3, 0.01, 2.0, 0.25


def conductivity(x: torch.Tensor) -> torch.Tensor:
    """Lenses of gravel and silt."""
    along, across = (2 * math.pi * x / x.new_tensor([45.0, 17.0])).unbind(-1)
    return 10 * torch.exp(2 * torch.sin(along + torch.cos(across / 2)) * torch.sin(across))


def darcy(head: torch.Tensor, d: Operators, x: torch.Tensor) -> torch.Tensor:
    return d.diffusion(conductivity(x), head)


def transport(c: torch.Tensor, d: Operators, flow: torch.Tensor) -> torch.Tensor:
    used = POROSITY * DEGRADATION * c[..., 0] * c[..., 1]
    reaction = torch.stack([-used, -used, used], dim=-1)
    return d.diffusion(DISPERSION, c) - d.advection(flow, c) + reaction


def inflow(x: torch.Tensor, t: float) -> torch.Tensor:
    leak = torch.exp(-(((x[..., 1] - 25) / 5) ** 4))
    return torch.stack([leak, OXYGEN * (1 - leak), 0 * leak], dim=-1)


def build(cells: int, **model_options: Any) -> PDE:
    """Return the transport on `cells` × `cells` / 2 cells, in the steady flow. Collective."""
    grid = Grid((cells, max(cells // 2, 2)))
    heads = {"x-": Dirichlet(1.0), "x+": Dirichlet(0.0)}
    water = PDE(grid, darcy, species=("head",), lengths=LENGTHS, boundaries=heads, prefix="darcy_")
    water.solve_steady()
    flow = water.evaluate(lambda head, d, x: d.flux(conductivity(x), head[..., 0]))
    return PDE(
        grid,
        transport,
        species=("pollutant", "oxygen", "product"),
        initial=(0.0, OXYGEN, 0.0),
        lengths=LENGTHS,
        capacity=POROSITY,
        boundaries={"x-": Dirichlet(inflow), "x+": Neumann()},
        parameters={"flow": flow},
        **model_options,
    )
