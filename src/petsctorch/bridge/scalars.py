"""PETSc's number types as torch's."""

import numpy as np
import torch
from petsc4py import PETSc

SCALAR = torch.from_numpy(np.empty(0, PETSc.ScalarType)).dtype
INDEX = torch.from_numpy(np.empty(0, PETSc.IntType)).dtype
