"""PETSc's number types as torch's."""

import numpy as np
import torch
from petsc4py import PETSc

SCALAR = torch.from_numpy(np.empty(0, PETSc.ScalarType)).dtype
INDEX = torch.from_numpy(np.empty(0, PETSc.IntType)).dtype


def require_real_doubles(asker: str) -> None:
    if torch.float64 != SCALAR:
        raise NotImplementedError(f"{asker} needs a PETSc of real doubles, not of {SCALAR}")
