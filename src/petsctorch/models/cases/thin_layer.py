"""Smog over a city: stiff chemistry in a layer 100 km wide and 1 km deep.

An illustration, not a calibrated mechanism. Units are km, hours from sunrise, and 100 ppb.
Vertical mixing couples cells a thousand times more strongly than horizontal mixing does.
"""

import math
from typing import Any

import torch

from petsctorch.grid.grid import Grid
from petsctorch.models.boundaries import Neumann, Robin
from petsctorch.models.reaction_diffusion import ReactionDiffusion

CELLS, END_TIME, TOLERANCE = 48, 6.0, 1e-4
SPECIES = ("NO", "NO2", "O3", "VOC", "RO2")
LENGTHS, HORIZONTAL_MIXING = (100.0, 100.0, 1.0), 2.0
BACKGROUND = (0.002, 0.02, 0.3, 0.2, 0.0)
EMISSION = (0.1, 0.01, 0.0, 0.8, 0.0)
PHOTOLYSIS, TITRATION, OXIDATION, CONVERSION, TERMINATION = 30.0, 1500.0, 0.3, 2e4, 500.0
OZONE_DEPOSITION = 0.02
OPTIONS = {"pc_python_type": "petsctorch.Line", "snes_rtol": 1e-5, "ksp_rtol": 1e-3}


def sunlight(t: torch.Tensor) -> torch.Tensor:
    return 0.1 + 0.9 * torch.sin(math.pi * t / 12).clamp(min=0)


def chemistry(sun: Any, *concentrations: Any) -> list[Any]:
    no, no2, o3, voc, ro2 = concentrations
    cycle = PHOTOLYSIS * sun * no2 - TITRATION * no * o3
    oxidation = OXIDATION * sun * voc
    conversion, termination = CONVERSION * ro2 * no, TERMINATION * ro2 * no2
    return [
        cycle - conversion,
        conversion - cycle - termination,
        cycle,
        -oxidation,
        oxidation - conversion - termination - ro2,
    ]


def reaction(y: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
    return torch.stack(chemistry(sunlight(t), *y.unbind(-1)), dim=-1)


def vertical_mixing(x: torch.Tensor) -> torch.Tensor:
    height = x[..., 2]
    return 0.05 + 8 * height * (1 - height) ** 2


def city(x: torch.Tensor) -> torch.Tensor:
    """Return the share of the full emission at points on the ground."""
    centres = x.new_tensor([[40.0, 45.0], [65.0, 62.0]])
    distance = (x[..., None, :2] - centres).square().sum(dim=-1)
    return (torch.exp(-distance / x.new_tensor([150.0, 40.0]))).sum(dim=-1)


def build(cells: int, options: Any = OPTIONS, **model_options: Any) -> ReactionDiffusion:
    """Return the model on `cells` × `cells` × `cells` / 2 points. Collective."""
    ground: list[Any] = [Neumann(lambda x, t, rate=rate: rate * city(x)) for rate in EMISSION]
    ground[SPECIES.index("O3")] = Robin(OZONE_DEPOSITION)
    ground[SPECIES.index("RO2")] = Neumann()
    # Whole columns on each rank spare the line solves all communication.
    sizes, ranks = (cells, cells, max(cells // 2, 2)), (None, None, 1)
    return ReactionDiffusion(
        Grid(sizes, periodic=(True, True, False), proc_sizes=ranks),
        reaction,
        species=SPECIES,
        diffusion={"x": HORIZONTAL_MIXING, "y": HORIZONTAL_MIXING, "z": vertical_mixing},
        initial=BACKGROUND,
        lengths=LENGTHS,
        boundaries={"z-": ground},
        options=options,
        **model_options,
    )
