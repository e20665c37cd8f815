"""LU and its solve by torch's own routines."""

import torch
from torch import Tensor

from petsctorch.kernels.dense._torch.pieces import flag_non_finite, piecewise, solve_sharing
from petsctorch.kernels.lapack import lu_factor_ex


@piecewise("any", "by columns", "vector", "number")
def lu_factor(a: Tensor, lu: Tensor, pivots: Tensor, info: Tensor) -> None:
    lu_factor_ex(a, (lu, pivots, info))
    # Any NaN or infinity reaches the diagonal.
    flag_non_finite(lu.diagonal(0, -2, -1), info)


@piecewise("by columns", "vector", "any", "by columns", factors=2)
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, out: Tensor, adjoint: bool) -> None:
    def solve(b: Tensor, out: Tensor) -> None:
        torch.linalg.lu_solve(lu, pivots, b, adjoint=adjoint, out=out)

    solve_sharing(solve, lu, b, out)
