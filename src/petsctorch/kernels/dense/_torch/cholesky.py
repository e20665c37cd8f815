"""Cholesky factors and their solve by torch's own routines."""

import torch
from torch import Tensor

from petsctorch.kernels.dense._protocol import failures_for
from petsctorch.kernels.dense._torch.pieces import piecewise


@piecewise("any", "by columns", "number")
def cholesky(a: Tensor, out: Tensor, info: Tensor) -> None:
    torch.linalg.cholesky_ex(a, out=(out, info))
    failures_for(a).flag_non_finite(out, "diagonal", info)


@piecewise("dense", "any", "dense", factors=1)
def cholesky_solve(lower: Tensor, b: Tensor, out: Tensor) -> None:
    # torch.cholesky_solve would copy the factors whatever their layout.
    torch.linalg.solve_triangular(lower, b, upper=False, out=out)
    torch.linalg.solve_triangular(lower.mH, out, upper=True, out=out)
