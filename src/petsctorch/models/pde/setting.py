"""All that a function's graph depends on, apart from the function: no sizes and no values."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import torch

from petsctorch.runtime.partition import AXIS_NAMES

Offset = tuple[int, ...]
# Of a Jacobian: the neighbour, the rate's species and the neighbour's.
Entry = tuple[Offset, int, int]

# The names of inputs. All but the time's have a space, so that no parameter can take them.
STATE, TIME, MASK, CAPACITY = "the state", "t", "the mask", "the capacity"
# These belong to the solver: see `Evaluator`.
UNITS, WEIGHTS, INERTIA, SHIFT = "the units", "the weights", "the inertia", "the shift"
SLOPE = "the slope"


def along(what: str, axis: int) -> str:
    """Name the input that holds each cell's "point", "width" or "index" along an axis."""
    return f"the {what} along {AXIS_NAMES[axis]}"


class Face(NamedTuple):
    """The lower (-1) or upper (1) side of a cell, or of the domain, along an axis."""

    axis: int
    side: int

    def __str__(self) -> str:
        return AXIS_NAMES[self.axis] + "-+"[self.side > 0]

    def input(self, what: str) -> str:
        """Name a condition's "value", "flux" or "transfer", or the mark of the "cells" here."""
        return f"the {what} at face {self}"

    def offset(self, dim: int) -> Offset:
        return tuple(self.side * (axis == self.axis) for axis in range(dim))


class Condition(enum.Enum):
    """What holds for one species on one face of the domain."""

    WALL = enum.auto()  # None was given, and nothing crosses.
    OPEN = enum.auto()  # Neumann(0), which only advection crosses.
    NEUMANN = enum.auto()
    ROBIN = enum.auto()
    DIRICHLET = enum.auto()

    @property
    def sets_flux(self) -> bool:
        return self in (Condition.NEUMANN, Condition.ROBIN)


class Spec(NamedTuple):
    """An input's shape and type in one cell, and the axes along which it varies."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Setting:
    """It is the same on all ranks.

    Attributes:
        conditions: Those of each species, on each face that is not periodic.
        inputs: All that the function and the operators may read, by name.
        parameters: The names of the user's own inputs.
        less_local: Leave out the part of the rate that couples no cells.
    """

    dim: int
    species: int
    radial_power: int
    conditions: dict[Face, tuple[Condition, ...]]
    inputs: dict[str, Spec]
    parameters: tuple[str, ...]
    less_local: bool = False

    def __hash__(self) -> int:
        return hash((*self.conditions.items(), *self.inputs.items()))

    def is_stretched(self, axis: int) -> bool:
        return bool(self.inputs[along("width", axis)].axes)
