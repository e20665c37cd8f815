"""The size of grid that this build of PETSc can index."""

import math

import numpy as np
from petsc4py import PETSc

_INDEX = np.iinfo(PETSc.IntType)
_LARGEST_INDEX = int(_INDEX.max)


def require_indexable(sizes: tuple[int, ...], dof: int) -> None:
    """Raise ValueError if a Vec over the grid would overflow PETSc's integers."""
    if (unknowns := math.prod(sizes) * dof) > _LARGEST_INDEX:
        cure = "; build PETSc with --with-64-bit-indices" if _INDEX.bits < 64 else ""
        raise ValueError(
            f"a grid of sizes {sizes} with dof {dof} has {unknowns:,} unknowns, too large for "
            f"PETSc's {_INDEX.bits}-bit integers (at most {_LARGEST_INDEX:,}){cure}"
        )
