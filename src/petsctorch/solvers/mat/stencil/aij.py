"""Assemble a stencil into an AIJ matrix, and refresh its values without touching the pattern."""

import ctypes

import numpy as np
import torch
from petsc4py import PETSc

from petsctorch.bridge.devices import aij_type_for, device_of
from petsctorch.bridge.scalars import SCALAR
from petsctorch.kernels.coefficients import DIAGONAL_KIND, FULL_KIND, Term, promoted
from petsctorch.kernels.pages import allocate
from petsctorch.runtime import libpetsc
from petsctorch.solvers.mat.stencil.pieces import Pieces


def preallocated(pieces: Pieces, mat: PETSc.Mat, *, owned_only: bool = False) -> PETSc.Mat:
    """Return an AIJ matrix with the pattern of the stencil matrix `mat`. Collective.

    With `owned_only` it is serial, holds this rank's diagonal block, and is not collective.
    """
    dof = mat.getBlockSize()
    first, last = mat.getOwnershipRange()
    sources = [pieces.source_points(source) for source in range(len(pieces.shapes))]
    indices = [
        torch.from_numpy((points[..., None] * dof + np.arange(dof)).astype(PETSc.IntType))
        for points in sources
    ]
    rows, columns = [indices[0].new_empty(0)], [indices[0].new_empty(0)]
    for term in pieces.terms:
        row, column = indices[0][term.box(term.target)], indices[term.source][term.box(term.origin)]
        if term.entry:
            row, column = row[..., term.entry[0]], column[..., term.entry[1]]
        elif term.coefficient.ndim == 3 + FULL_KIND:
            row, column = torch.broadcast_tensors(row[..., :, None], column[..., None, :])
        rows.append(row.reshape(-1))
        columns.append(column.reshape(-1))
    all_rows, all_columns = torch.cat(rows), torch.cat(columns)
    del rows, columns
    if owned_only:
        all_columns[all_columns >= last] = -1  # PETSc skips negative indices.
        all_rows -= first
        all_columns -= first

    aij = PETSc.Mat().create(PETSc.COMM_SELF if owned_only else mat.comm)
    aij.setSizes(((last - first, None),) * 2, dof)
    aij.setType(aij_type_for(device_of(mat)))
    aij.setPreallocationCOO(all_rows.numpy(), all_columns.numpy())
    return aij


def fill(aij: PETSc.Mat, terms: list[Term], dof: int, device: torch.device) -> None:
    """Set the values of a matrix from `preallocated`. Collective over that matrix."""
    parts = [
        t.coefficient if t.entry else promoted(t.coefficient, 3, DIAGONAL_KIND, dof) for t in terms
    ]
    counts = [part.numel() for part in parts]
    values = allocate((sum(counts),), SCALAR, device)
    for place, part in zip(values.split(counts), parts, strict=True):
        place.view(part.shape).copy_(part)
    # PETSc takes an address on either side; petsc4py's setValuesCOO takes only NumPy's arrays.
    address = ctypes.c_void_p(values.data_ptr())
    libpetsc.call("MatSetValuesCOO", aij, address, PETSc.InsertMode.INSERT_VALUES)
