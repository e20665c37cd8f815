"""The equations of `bench pde` as rates: the same discrete ones as in `_pde_by_hand.py`."""

from typing import Any

import torch
from torch import Tensor

from petsctorch.models.pde.operators import Operators


def _walls(d: Operators) -> list[Tensor]:
    """Return the bottom, top, left and right vertices, for cells as wide as their distance."""
    (i, j), last = d.index.unbind(-1), 1 / d.spacing[..., 0] - 0.5
    return [wall[..., None] for wall in (j == 0, j > last, i == 0, i > last)]


def bratu(u: Tensor, d: Operators, strength: Tensor) -> Tensor:
    bottom, top, left, right = _walls(d)
    is_wall = bottom | top | left | right
    # As in the tutorial, the rows inside read a wall's value, 0, and not its unknown.
    rate = d.laplacian(u.where(~is_wall, 0.0)) + strength[..., None] * u.exp()
    return torch.where(is_wall, -u, rate)


def cavity(y: Tensor, d: Operators, lid: Any, grashof: Any) -> Tensor:
    h, (u, v, omega, heat) = d.spacing[..., 0], y.unbind(-1)
    east, west, north, south = (d.shift(y, offset) for offset in ((1, 0), (-1, 0), (0, 1), (0, -1)))
    along_x, along_y = ((east - west) / 2).unbind(-1), ((north - south) / 2).unbind(-1)
    carried = torch.zeros_like(y)
    for speed, before, after in ((y[..., :1], west, east), (y[..., 1:2], south, north)):
        carried = carried + speed * torch.where(speed > 0, y - before, after - y)
    others = along_y[2], -along_x[2], grashof * along_x[3] - carried[..., 2], -carried[..., 3]
    rows = d.laplacian(y) + torch.stack(others, dim=-1) / h[..., None]
    conditions: tuple[tuple[Any, Tensor, Any], ...] = (
        (0, u - north[..., 0], north[..., 3]),
        (lid, south[..., 0] - u, south[..., 3]),
        (0, east[..., 1] - v, 0),
        (0, v - west[..., 1], 1),
    )
    for is_wall, (speed, shear, warmth) in zip(_walls(d), conditions, strict=True):
        wall = torch.stack([speed - u, -v, shear / h - omega, warmth - heat], dim=-1)
        rows = wall.where(is_wall, rows)
    return rows


def cahn_hilliard(c: Tensor, d: Operators) -> Tensor:
    return d.laplacian(c**3 - c - 1e-3 * d.laplacian(c))


def gray_scott(y: Tensor, d: Operators) -> Tensor:
    u, v = y.unbind(-1)
    growth = u * v * v
    rates = (
        8e-5 * d.laplacian(u) + 0.024 * (1 - u) - growth,
        4e-5 * d.laplacian(v) + growth - 0.084 * v,
    )
    return torch.stack(rates, dim=-1)
