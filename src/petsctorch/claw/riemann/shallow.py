"""The shallow water equations in 1D and 2D: q is the depth, then the discharge along each axis.

See LeVeque, Finite Volume Methods for Hyperbolic Problems (2002), sections 15.3 and 21.7.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from petsctorch.claw.riemann.contract import RiemannSolver


def _roe_waves(
    left: Tensor, right: Tensor, jump: Tensor, grav: Tensor, axis: int
) -> tuple[list[Tensor], list[Tensor]]:
    """Split a jump into the eigenvectors of Roe's matrix, and return them with their speeds."""
    root_left, root_right = left[0].sqrt(), right[0].sqrt()
    velocity = (left[1:] / root_left + right[1:] / root_right) / (root_left + root_right)
    u, c, along = velocity[axis], (grav * ((left[0] + right[0]) * 0.5)).sqrt(), 1 + axis
    slow = ((u + c) * jump[0] - jump[along]) * (0.5 / c)
    fast = (jump[along] - (u - c) * jump[0]) * (0.5 / c)
    waves = [torch.cat([strength[None], strength * velocity]) for strength in (slow, fast)]
    waves[0][along], waves[1][along] = slow * (u - c), fast * (u + c)
    if len(jump) == 2:
        return waves, [u - c, u + c]
    shear = torch.zeros_like(jump)
    shear[2 - axis] = jump[2 - axis] - velocity[1 - axis] * jump[0]
    return [waves[0], shear, waves[1]], [u - c, u, u + c]


def _roe(
    left: Tensor, right: Tensor, problem_data: Mapping[str, Tensor], axis: int
) -> tuple[Any, ...]:
    grav = problem_data["grav"]
    waves, speeds = _roe_waves(left, right, right - left, grav, axis)

    def speed(q: Tensor, sign: int) -> Tensor:
        return q[1 + axis] / q[0] + sign * (grav * q[0]).sqrt()

    def leftward(before: Tensor, roe: Tensor, after: Tensor) -> Tensor:
        """Harten and Hyman's entropy fix sends a part of a transonic rarefaction each way."""
        part = before * ((after - roe) / (after - before))
        return torch.where((before < 0) & (after > 0), part, roe.clamp(max=0))

    amdq = leftward(speed(left, -1), speeds[0], speed(left + waves[0], -1)) * waves[0]
    last = leftward(speed(right - waves[-1], 1), speeds[-1], speed(right, 1)) * waves[-1]
    if len(waves) == 3:
        amdq = torch.where(speeds[1] > 0, amdq, amdq + speeds[1] * waves[1] + last)
    else:
        amdq = amdq + last
    amdq = torch.where((speed(left, -1) > 0) & (speeds[0] > 0), 0.0, amdq)
    return waves, speeds, amdq, sum(s * wave for s, wave in zip(speeds, waves, strict=True)) - amdq


def _roe_transverse(
    left: Tensor, right: Tensor, fluctuation: Tensor, problem_data: Mapping[str, Tensor], axis: int
) -> tuple[Any, ...]:
    pairs = list(
        zip(*_roe_waves(left, right, fluctuation, problem_data["grav"], axis), strict=True)
    )
    down = sum(speed.clamp(max=0) * wave for wave, speed in pairs)
    return down, sum(speed.clamp(min=0) * wave for wave, speed in pairs)


shallow_roe_with_efix = RiemannSolver(_roe, _roe_transverse, name="shallow_roe_with_efix")
