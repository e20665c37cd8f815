"""A model's `capacity` and `mask`, as inputs of its rate."""

from typing import Any

import torch

from petsctorch.models.arguments import evaluated, require_not_negative
from petsctorch.models.mesh import Mesh
from petsctorch.models.pde.setting import CAPACITY, MASK


def read_capacity(given: Any, species: int, mesh: Mesh) -> dict[str, torch.Tensor]:
    values = evaluated(given, "capacity", species, mesh.points(), followed=True)
    return {CAPACITY: require_not_negative(values, "capacity").clone()}


def read_mask(given: Any, x: torch.Tensor) -> dict[str, torch.Tensor]:
    if given is None:
        return {}
    values = evaluated(given, "mask", 1, x)[..., 0]
    if not ((values == 0) | (values == 1)).all():
        raise ValueError(f"mask must be True or False in each cell, not {values.unique()}")
    return {MASK: values != 0}
