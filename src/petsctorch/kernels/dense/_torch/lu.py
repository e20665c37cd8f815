"""LU and its solve by torch's own routines."""

import torch
from torch import Tensor

from petsctorch.kernels.dense._protocol import failures_for
from petsctorch.kernels.dense._torch.pieces import piecewise
from petsctorch.kernels.lapack import lu_factor_ex


@piecewise("any", "by columns", "vector", "number")
def lu_factor(a: Tensor, lu: Tensor, pivots: Tensor, info: Tensor) -> None:
    lu_factor_ex(a, (lu, pivots, info))
    # Any NaN or infinity reaches the diagonal.
    failures_for(a).flag_non_finite(lu, "diagonal", info)


@piecewise("by columns", "vector", "any", "by columns", factors=2)
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, out: Tensor, adjoint: bool) -> None:
    torch.linalg.lu_solve(lu, pivots, b, adjoint=adjoint, out=out)
