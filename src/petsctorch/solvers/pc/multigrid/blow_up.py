"""Refuse a cycle that makes errors far larger.

A Krylov method that measures the preconditioned residual would take its first steps for success.
"""

import math
from collections.abc import Callable

import torch
from petsc4py import PETSc

from petsctorch.bridge.tensor import export
from petsctorch.solvers.pc.base import Breakdown

# A Krylov method removes a few errors that grow by less than the second.
_HARMLESS_GROWTH, _MOST_GROWTH = 10, 300


class BlowUp(Breakdown):
    """The levels exist, but their cycle diverges."""


def require_no_blow_up(
    mat: PETSc.Mat, cycle: Callable[[torch.Tensor], None], device: torch.device
) -> None:
    """`cycle` works in place on a tensor on `device`. Collective; the error is on all ranks."""
    comm, (error, product) = mat.comm.tompi4py(), mat.createVecs()
    values = export(error, "w")
    values.copy_(torch.arange(*error.getOwnershipRange(), device=values.device)).sin_().add_(1)
    growth, norm = 0.0, error.norm()
    # The first cycle may only have mixed unknowns of different units.
    for most in (_HARMLESS_GROWTH, _MOST_GROWTH):
        mat.mult(error, product)
        cycle(correction := export(product, "rw").to(device))
        values = export(error, "rw")
        values -= correction.to(values.device)
        before, norm = norm, math.sqrt(comm.allreduce(float(values.norm()) ** 2))
        if (growth := norm / before) < most:
            break
    error.destroy()
    product.destroy()
    if not growth < _MOST_GROWTH:
        raise BlowUp(
            f"a cycle multiplies the error by {growth:.1g}, so this matrix needs another "
            "preconditioner, such as BlockILU or hypre"
        )
