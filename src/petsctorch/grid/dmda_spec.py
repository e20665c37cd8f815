"""DMDA.create's arguments in a normal form, so that equal DMDAs have equal keys."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.grid.communicators import petsc_comm
from petsctorch.grid.limits import require_indexable
from petsctorch.memory.estimate import dmda_bytes
from petsctorch.runtime.partition import (
    Ownership,
    grid_sizes,
    partition,
    require_room_for_ghosts,
    whole_number,
)

_Boundary = PETSc.DM.BoundaryType
_Stencil = PETSc.DMDA.StencilType
_BOUNDARIES = {
    name: getattr(_Boundary, name.upper())
    for name in ("none", "ghosted", "mirror", "periodic", "twist")
}
_STENCILS = {"star": _Stencil.STAR, "box": _Stencil.BOX}


class DMDASpec(NamedTuple):
    """Only integers, so that its hash is the same on every rank."""

    sizes: tuple[int, ...]
    dof: int
    boundary_type: tuple[int, ...]
    stencil_type: int
    stencil_width: int
    ownership_ranges: Ownership

    def create(self, comm: MPI.Intracomm) -> PETSc.DMDA:
        """Return a new DMDA. Collective."""
        return PETSc.DMDA().create(**self._asdict(), comm=petsc_comm(comm))

    def estimated_bytes(self, extents: Iterable[int] | None = None) -> int:
        """Return the cost on a rank that owns `extents`; by default on the fullest rank."""
        extents = map(max, self.ownership_ranges) if extents is None else extents
        points = math.prod(n + 2 * self.stencil_width for n in extents)
        return dmda_bytes(points, np.dtype(PETSc.IntType).itemsize)


def normalise(
    ranks: int,
    dim: Any = None,
    dof: Any = None,
    sizes: Any = None,
    proc_sizes: Any = None,
    boundary_type: Any = None,
    stencil_type: Any = None,
    stencil_width: Any = None,
    setup: bool = True,
    ownership_ranges: Any = None,
) -> DMDASpec:
    """Check DMDA.create's arguments and fill in its defaults. Not collective."""
    if isinstance(dim, Iterable):  # DMDA.create takes the sizes as its first argument too.
        dim, sizes = None, dim
    if sizes is None or not setup:
        raise ValueError("a pooled DMDA is already set up, so it needs sizes and setup=True")
    sizes = grid_sizes(sizes)
    if dim not in (None, PETSc.DECIDE, len(sizes)):
        raise ValueError(f"dim is {dim!r}, but sizes {sizes} has {len(sizes)} entries")
    dof = 1 if dof in (None, PETSc.DECIDE) else whole_number("dof", dof, 1)
    width = 0 if stencil_width in (None, PETSc.DECIDE) else stencil_width
    width = whole_number("stencil_width", width, 0)
    stencil = _choice("stencil_type", "box" if stencil_type is None else stencil_type, _STENCILS)
    boundaries = _boundaries(boundary_type, len(sizes))
    require_indexable(sizes, dof)
    ownership = partition(sizes, ranks, proc_sizes, ownership_ranges)
    # PETSc makes this check on each rank alone, which would leave the others waiting.
    # In 1D it asks for room even where no ghost is filled.
    checked = [kind == _Boundary.PERIODIC or (len(sizes) == 1 < sizes[0]) for kind in boundaries]
    require_room_for_ghosts(ownership, checked, width)
    return DMDASpec(sizes, dof, boundaries, stencil, width, ownership)


def _boundaries(given: Any, dim: int) -> tuple[int, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        return (_boundary(given),) * dim
    return (*map(_boundary, given), *(_Boundary.NONE,) * dim)[:dim]


def _boundary(given: Any) -> int:
    if given is None or isinstance(given, bool):
        return _Boundary.PERIODIC if given else _Boundary.NONE
    return _choice("boundary_type", given, _BOUNDARIES)


def _choice(name: str, given: Any, choices: dict[str, int]) -> int:
    number = choices.get(given) if isinstance(given, str) else given
    if number is None or number not in choices.values():
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {given!r}")
    return int(number)
