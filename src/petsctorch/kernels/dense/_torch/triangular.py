"""Triangular solves by torch's own routine."""

import torch
from torch import Tensor

from petsctorch.kernels.dense._torch.pieces import piecewise


@piecewise("dense", "any", "dense", factors=1)
def solve_triangular(a: Tensor, b: Tensor, out: Tensor, upper: bool, unit: bool) -> None:
    torch.linalg.solve_triangular(a, b, upper=upper, unitriangular=unit, out=out)
