"""Shallow water in 1D and 2D: q is the depth and the momentum along each axis.

`problem_data` has grav. Where 1D and 2D take different lines, it is to round as Clawpack does in
each: SharpClaw's weights can turn the last bit of a flat state into the ninth digit.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from petsctorch.claw.riemann.contract import RiemannSolver
from petsctorch.claw.riemann.vectors import (
    Parts,
    ProblemData,
    Vector,
    Waves,
    combined,
    leftward_speed,
    scaled,
    turned,
    upwinded,
    with_shares,
)

# In 2D, an f-wave that is slower than this is shared between the cells.
_STANDING = 1e-14


def _decompose(
    jump: Tensor, left: Tensor, right: Tensor, grav: Tensor, axis: int
) -> tuple[list[Vector], Vector]:
    """Return a jump's waves along an axis at Roe's average of two states, and their speeds."""
    root_left, root_right = left[0].sqrt(), right[0].sqrt()
    velocity = (left[1:] / root_left + right[1:] / root_right) / (root_left + root_right)
    u, *across = turned(list(velocity), axis)
    c = (0.5 * grav * (left[0] + right[0])).sqrt()

    depth, along = jump[0], jump[1 + axis]
    waves = []
    for speed, twice in ((u - c, (u + c) * depth - along), (u + c, along - (u - c) * depth)):
        strength = twice * (0.5 / c) if across else 0.5 * twice / c
        waves.append(scaled(strength, [1, *turned([speed, *across], axis)]))
    shears = [[0, *turned([0, jump[2 - axis] - v * depth], axis)] for v in across]
    return [waves[0], *shears, waves[1]], [u - c, *[u] * len(shears), u + c]


def _roe(left: Tensor, right: Tensor, problem_data: ProblemData, axis: int) -> Waves:
    grav, is_2d = problem_data["grav"], len(left) == 3
    waves, speeds = _decompose(right - left, left, right, grav, axis)

    def characteristic(q: Sequence[Tensor], sign: int) -> Tensor:
        return q[1 + axis] / q[0] + sign * (grav * q[0]).sqrt()

    past_slow = [value + jump for value, jump in zip(left, waves[0], strict=True)]
    before_fast = [value - jump for value, jump in zip(right, waves[-1], strict=True)]
    slow_sides = characteristic(list(left), -1), characteristic(past_slow, -1)
    fast_sides = characteristic(before_fast, +1), characteristic(list(right), +1)
    slow = leftward_speed(speeds[0], *slow_sides, divides_first=is_2d)
    fast = leftward_speed(speeds[-1], *fast_sides, divides_first=is_2d)
    # No part of the fast wave overtakes one that goes to the right.
    is_blocked = speeds[1] > 0 if is_2d else (slow_sides[0] >= 0) & (speeds[0] > 0)
    shears = [speed.clamp(max=0) for speed in speeds[1:-1]]
    return with_shares(waves, speeds, [slow, *shears, torch.where(is_blocked, 0, fast)])


def _roe_across(
    left: Tensor, right: Tensor, fluctuation: Tensor, problem_data: ProblemData, axis: int
) -> Parts:
    waves, speeds = _decompose(fluctuation, left, right, problem_data["grav"], axis)
    return upwinded(speeds, waves)


def _side(q: Tensor, problem_data: ProblemData, axis: int) -> Vector:
    """Return the depth, the flux of normal momentum, and the velocity from `axis` on."""
    h, least = q[0], problem_data["dry_tolerance"]
    is_dry = h <= least if len(q) == 2 else h < least
    u, *across = turned(list(torch.where(is_dry, 0, q[1:] / h)), axis)
    flux = torch.where(is_dry, 0, h * u**2 + 0.5 * problem_data["grav"] * h**2)
    return [torch.where(is_dry, 0, h) if across else h, flux, u, *across]


def _over_bathymetry(
    left: Tensor,
    right: Tensor,
    aux_left: Tensor,
    aux_right: Tensor,
    problem_data: ProblemData,
    axis: int,
) -> Waves:
    """Split the jump in the flux, less the bottom's push, so that a lake at rest has no waves."""
    grav = problem_data["grav"]
    h_l, flux_l, u_l, *across_l = _side(left, problem_data, axis)
    h_r, flux_r, u_r, *across_r = _side(right, problem_data, axis)
    c_squared = grav * (0.5 * (h_l + h_r))
    u = (h_l.sqrt() * u_l + h_r.sqrt() * u_r) / (h_l.sqrt() + h_r.sqrt())
    slowest = torch.minimum(u - c_squared.sqrt(), u_l - (grav * h_l).sqrt())
    fastest = torch.maximum(u + c_squared.sqrt(), u_r + (grav * h_r).sqrt())

    mass = h_r * u_r - h_l * u_l
    momentum = flux_r - flux_l + c_squared * (aux_right[0] - aux_left[0])
    slow = (fastest * mass - momentum) / (fastest - slowest)
    fast = (momentum - slowest * mass) / (fastest - slowest)
    shears = [
        [0, *turned([0, h_r * u_r * v_r - h_l * u_l * v_l - slow * v_l - fast * v_r], axis)]
        for v_l, v_r in zip(across_l, across_r, strict=True)
    ]
    waves = [
        scaled(slow, [1, *turned([slowest, *across_l], axis)]),
        *shears,
        scaled(fast, [1, *turned([fastest, *across_r], axis)]),
    ]
    speeds = [slowest, *[0.5 * (slowest + fastest)] * len(shears), fastest]

    least = _STANDING if shears else 0
    leftward = [torch.where(s < -least, 1, torch.where(s > least, 0, 0.5)) for s in speeds]
    rightward = [1 - share for share in leftward]
    return waves, speeds, combined(leftward, waves), combined(rightward, waves)


# Roe's solver with the entropy fix.
shallow_roe_with_efix = RiemannSolver(_roe, _roe_across, name="shallow_roe_with_efix")
# aux[0] is the height of the bottom, and `problem_data` also has dry_tolerance.
shallow_bathymetry = RiemannSolver(
    _over_bathymetry, _roe_across, fwave=True, name="shallow_bathymetry"
)
