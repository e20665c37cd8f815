"""An ideal gas in any dimension: q is the density, the momentum along each axis and the energy.

`problem_data` has gamma. Terms are summed from the normal axis on, which makes the rounding the
same along all axes, and Clawpack's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from petsctorch.claw.riemann.contract import RiemannSolver
from petsctorch.claw.riemann.hll import two_waves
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


class _Average(NamedTuple):
    """Roe's state between two cells."""

    velocity: Vector
    speed_squared: Tensor
    enthalpy: Tensor
    sound_squared: Tensor


def _squared(vector: Sequence[Tensor], axis: int) -> Tensor:
    first, *others = (component**2 for component in turned(vector, axis))
    return sum(others, first)


def _pressure(q: Sequence[Tensor], gamma: Tensor, axis: int) -> Tensor:
    return (gamma - 1) * (q[-1] - 0.5 * _squared(q[1:-1], axis) / q[0])


def _characteristic(q: Sequence[Tensor], gamma: Tensor, axis: int, sign: int) -> Tensor:
    """Return the speed of the sound that travels with the axis, or against it."""
    return q[1 + axis] / q[0] + sign * (gamma * _pressure(q, gamma, axis) / q[0]).sqrt()


def _average(
    left: Tensor, right: Tensor, gamma: Tensor, axis: int, pressures: Vector | None = None
) -> _Average:
    root_left, root_right = left[0].sqrt(), right[0].sqrt()

    def mean(behind: Tensor, ahead: Tensor) -> Tensor:
        return (behind / root_left + ahead / root_right) / (root_left + root_right)

    p_left, p_right = pressures or [_pressure(list(q), gamma, axis) for q in (left, right)]
    velocity = list(map(mean, left[1:-1], right[1:-1]))
    squared, enthalpy = _squared(velocity, axis), mean(left[-1] + p_left, right[-1] + p_right)
    return _Average(velocity, squared, enthalpy, (gamma - 1) * (enthalpy - 0.5 * squared))


def _decompose(
    jump: Tensor, mean: _Average, gamma: Tensor, axis: int, *, parts_shear: bool = False
) -> tuple[list[Vector], Vector]:
    """Return a jump's waves along an axis, and their speeds: sound, a contact and sound.

    With `parts_shear`, the shear is a wave of its own, before the rest of the contact.
    """
    density, *momentum, energy = jump
    momentum, (u, *across) = turned(momentum, axis), turned(mean.velocity, axis)
    c, enthalpy = mean.sound_squared.sqrt(), mean.enthalpy

    def wave(strength: Tensor, along: Tensor, carried: Tensor) -> Vector:
        return scaled(strength, [1, *turned([along, *across], -axis), carried])

    work = (v * m for v, m in zip([u, *across], momentum, strict=True))
    heat = sum(work, (enthalpy - mean.speed_squared) * density) - energy
    entropy = (gamma - 1) / (mean.sound_squared if across else c**2) * heat
    fast = (momentum[0] + (c - u) * density - c * entropy) / (2 * c)
    slow = density - entropy - fast

    contacts = [wave(entropy, u, 0.5 * mean.speed_squared)]
    for index, v in enumerate(across, 1):
        unit = turned([int(other == index) for other in range(len(momentum))], -axis)
        shear = scaled(momentum[index] - v * density, [0, *unit, v])
        contacts = [shear, *contacts] if parts_shear else [combined([1, 1], [*contacts, shear])]
    waves = [wave(slow, u - c, enthalpy - u * c), *contacts, wave(fast, u + c, enthalpy + u * c)]
    return waves, [u - c, *[u] * len(contacts), u + c]


def _roe(left: Tensor, right: Tensor, problem_data: ProblemData, axis: int) -> Waves:
    gamma = problem_data["gamma"]
    mean = _average(left, right, gamma, axis)
    # Clawpack limits the shear on its own in 2D only.
    waves, speeds = _decompose(right - left, mean, gamma, axis, parts_shear=len(left) == 4)

    past_slow = [value + jump for value, jump in zip(left, waves[0], strict=True)]
    before_fast = [value - jump for value, jump in zip(right, waves[-1], strict=True)]
    slow_sides = (_characteristic(q, gamma, axis, -1) for q in (list(left), past_slow))
    fast_sides = (_characteristic(q, gamma, axis, +1) for q in (before_fast, list(right)))
    leftward = [
        leftward_speed(speeds[0], *slow_sides),
        *(speed.clamp(max=0) for speed in speeds[1:-1]),
        torch.where(speeds[1] < 0, leftward_speed(speeds[-1], *fast_sides), 0),
    ]
    return with_shares(waves, speeds, leftward)


def _roe_across(
    left: Tensor,
    right: Tensor,
    fluctuation: Tensor,
    problem_data: ProblemData,
    axis: int,
    normal_axis: int,
) -> Parts:
    gamma = problem_data["gamma"]
    waves, speeds = _decompose(fluctuation, _average(left, right, gamma, normal_axis), gamma, axis)
    return upwinded(speeds, waves)


def _with_tracer(left: Tensor, right: Tensor, problem_data: ProblemData, axis: int) -> Waves:
    waves, speeds, to_left, to_right = _roe(left[:-1], right[:-1], problem_data, axis)
    u, jump = speeds[1], right[-1] - left[-1]
    back, forth = upwinded([u], [[jump]])
    waves = [*([*wave, 0] for wave in waves), [*[0] * len(to_left), jump]]
    return waves, [*speeds, u], to_left + back, to_right + forth


def _with_tracer_across(
    left: Tensor,
    right: Tensor,
    fluctuation: Tensor,
    problem_data: ProblemData,
    axis: int,
    normal_axis: int,
) -> Parts:
    gas = left[:-1], right[:-1]
    down, up = _roe_across(*gas, fluctuation[:-1], problem_data, axis, normal_axis)
    speed = _average(*gas, problem_data["gamma"], normal_axis).velocity[axis]
    back, forth = upwinded([speed], [[fluctuation[-1]]])
    return down + back, up + forth


def _hlle(
    left: Tensor, right: Tensor, problem_data: ProblemData, axis: int
) -> tuple[list[Vector], Vector]:
    gamma = problem_data["gamma"]
    (u_left, u_right), (p_left, p_right) = zip(
        *(_normal_velocity_and_pressure(q, gamma, axis) for q in (left, right)), strict=True
    )
    mean = _average(left, right, gamma, axis, [p_left, p_right])
    u, c = mean.velocity[axis], mean.sound_squared.sqrt()

    # Einfeldt's bounds, but with what Clawpack takes for a side's speed of sound, which is exact
    # only in a gas at rest. Above about Mach 1.8 it is NaN, and the average's speed stands alone.
    def sound(q: Tensor, u: Tensor) -> Tensor:
        return ((gamma - 1) * ((q[-1] + p_left) / q[0]) - u**2 / 2).sqrt()

    slow, fast = u_left - sound(left, u_left), u_right + sound(right, u_right)
    slowest = torch.where(slow < u - c, slow, u - c)
    fastest = torch.where(fast > u + c, fast, u + c)

    momentum = list(right[1:-1] * u_right - left[1:-1] * u_left)
    momentum[axis] = right[0] * u_right**2 - left[0] * u_left**2 + p_right - p_left
    energy = u_right * (right[-1] + p_right) - u_left * (left[-1] + p_left)
    flux_jump = [right[1 + axis] - left[1 + axis], *momentum, energy]
    return two_waves(left, right, flux_jump, slowest, fastest)


def _normal_velocity_and_pressure(q: Tensor, gamma: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    velocity = list(q[1:-1] / q[0])
    return velocity[axis], (gamma - 1) * (q[-1] - q[0] * _squared(velocity, axis) / 2)


# Roe's solver with the entropy fix.
euler_roe = RiemannSolver(_roe, _roe_across, name="euler_roe")
# The same, with one more value last in q, which the flow carries.
euler_roe_with_tracer = RiemannSolver(
    _with_tracer, _with_tracer_across, name="euler_roe_with_tracer"
)
euler_hlle = RiemannSolver(_hlle, name="euler_hlle")
