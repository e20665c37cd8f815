"""What several Riemann solvers do with their waves. A vector has one entry for each equation."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

# An entry is a tensor with a value for each interface, or a number.
Vector = list[Any]
ProblemData = Mapping[str, Any]
# The waves and their speeds, then the fluctuations that go left and right.
Waves = tuple[list[Vector], Vector, Vector, Vector]
# The parts of a fluctuation that go down and up along another axis.
Parts = tuple[Vector, Vector]

_Entry = TypeVar("_Entry")


def turned(components: Sequence[_Entry], axis: int) -> list[_Entry]:
    """Return components from the one along `axis` on. Turning by `-axis` undoes it."""
    return [*components[axis:], *components[:axis]]


def scaled(factor: Any, vector: Sequence[Any]) -> Vector:
    return [factor * entry for entry in vector]


def combined(weights: Sequence[Any], waves: Sequence[Vector]) -> Vector:
    """Return the sum of the waves, each times its weight."""
    return [sum(entries) for entries in zip(*map(scaled, weights, waves), strict=True)]


def upwinded(speeds: Sequence[Tensor], waves: Sequence[Vector]) -> Parts:
    """Return what the waves carry backwards and forwards."""
    backwards, forwards = [s.clamp(max=0) for s in speeds], [s.clamp(min=0) for s in speeds]
    return combined(backwards, waves), combined(forwards, waves)


def with_shares(waves: list[Vector], speeds: Vector, leftward: Sequence[Tensor]) -> Waves:
    """Return a solution in which only the `leftward` part of each speed acts on the left cell."""
    to_left, total = combined(leftward, waves), combined(speeds, waves)
    return waves, speeds, to_left, [t - part for t, part in zip(total, to_left, strict=True)]


def leftward_speed(
    speed: Tensor, behind: Tensor, ahead: Tensor, *, divides_first: bool = False
) -> Tensor:
    """Return min(speed, 0), but for the entropy fix of Harten and Hyman.

    `behind` and `ahead` are the characteristic speeds on the wave's two sides. If they straddle
    zero, it is a transonic rarefaction, and is shared between the cells.
    """
    gap, width = ahead - speed, ahead - behind
    share = behind * (gap / width) if divides_first else behind * gap / width
    return torch.where((behind < 0) & (ahead > 0), share, speed.clamp(max=0))
