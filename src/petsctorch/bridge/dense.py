"""View a rank's rows of a dense Mat as a tensor."""

import ctypes

import torch
from petsc4py import PETSc

from petsctorch.bridge.devices import HOST
from petsctorch.bridge.pointers import tensor_at
from petsctorch.bridge.scalars import SCALAR
from petsctorch.bridge.tensor import Mode
from petsctorch.runtime import libpetsc
from petsctorch.runtime.device import petsc_device

_ACCESS = {"r": "ArrayRead", "w": "ArrayWrite", "rw": "Array"}


def dense_columns(mat: PETSc.Mat, mode: Mode) -> torch.Tensor:
    """Return (columns, local rows), sharing memory; each column of the Mat is contiguous.

    Mat.toDLPack would keep its first shape for good, and refuses complex numbers.
    """
    on_gpu = mat.getType().endswith("cuda")
    device, access = petsc_device() if on_gpu else HOST, _ACCESS[mode] + "AndMemType" * on_gpu
    at = ctypes.c_void_p()
    libpetsc.call(f"MatDenseGet{access}", mat, ctypes.byref(at), *[None] * on_gpu)
    address = at.value
    libpetsc.call(f"MatDenseRestore{access}", mat, ctypes.byref(at))
    rows, columns, leading = mat.getLocalSize()[0], mat.getSize()[1], mat.getDenseLDA()
    if rows * columns == 0:
        return torch.empty((columns, rows), dtype=SCALAR, device=device)
    flat = tensor_at(address, (columns - 1) * leading + rows, SCALAR, mat, device)
    return flat.as_strided((columns, rows), (leading, 1))
