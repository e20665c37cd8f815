"""Lend a solver the DMDA of its grid, if its preconditioner needs one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from petsc4py import PETSc

from petsctorch.bridge.devices import aij_type_for, vec_type_for
from petsctorch.grid.grid import Grid
from petsctorch.grid.pool import lease_dmda
from petsctorch.solvers.database import needs_dm, with_defaults


@contextmanager
def dm_if_needed(
    grid: Grid, dof: int, prefix: str, device: torch.device
) -> Iterator[PETSc.DMDA | None]:
    """Yield a leased DMDA, or None if the options under `prefix` ask for none. Collective."""
    if not needs_dm(prefix):
        yield None
        return
    with (
        # No callback can discretise a coarser grid.
        with_defaults(prefix, {"pc_mg_galerkin": "both"}),
        lease_dmda(
            sizes=grid.sizes,
            dof=dof,
            boundary_type=["periodic" if wraps else "none" for wraps in grid.periodic],
            stencil_width=1,
            ownership_ranges=grid.ownership_ranges,
            comm=grid.comm,
        ) as dmda,
    ):
        dmda.setVecType(vec_type_for(device))
        dmda.setMatType(aij_type_for(device))
        # Linear interpolation needs an odd count of points between two boundaries.
        axes = zip(grid.sizes, grid.periodic, strict=True)
        if any(size % 2 == 0 and not periodic for size, periodic in axes):
            dmda.setInterpolationType(PETSc.DMDA.InterpolationType.Q0)
        yield dmda
