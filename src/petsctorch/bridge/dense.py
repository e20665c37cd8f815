"""View a rank's rows of a dense Mat as a tensor."""

import torch
from petsc4py import PETSc

from petsctorch.bridge.pointers import tensor_at
from petsctorch.bridge.scalars import SCALAR
from petsctorch.bridge.tensor import Mode


def dense_columns(mat: PETSc.Mat, mode: Mode) -> torch.Tensor:
    """Return (columns, local rows), sharing memory; each column of the Mat is contiguous."""
    array = mat.getDenseArray(readonly=mode == "r")
    rows, columns = array.shape
    if array.size == 0:
        return torch.empty((columns, rows), dtype=SCALAR)
    leading = mat.getDenseLDA()
    flat = tensor_at(array.ctypes.data, (columns - 1) * leading + rows, SCALAR, mat)
    return flat.as_strided((columns, rows), (leading, 1))
