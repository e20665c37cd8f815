"""LU and its solve by torch's own routines."""

import numpy as np
import torch
from torch import Tensor

from petsctorch.kernels._torch.pieces import flag_non_finite, piecewise, solve_sharing

# From this size MKL starts threads inside torch's own, and then hangs or returns wrong pivots.
_NESTED_THREADS_SIZE = 150


def factor_into(a: Tensor, lu: Tensor, pivots: Tensor, info: Tensor) -> None:
    if a.shape[-1] >= _NESTED_THREADS_SIZE and a.is_cpu and torch.get_num_threads() > 1:
        for i in np.ndindex(*info.shape):
            torch.linalg.lu_factor_ex(a[i], out=(lu[i], pivots[i], info[i]))
    else:
        torch.linalg.lu_factor_ex(a, out=(lu, pivots, info))
    flag_non_finite(lu.diagonal(0, -2, -1), info)


lu_factor = piecewise("any", "by columns", "vector", "number")(factor_into)


@piecewise("by columns", "vector", "any", "by columns", factors=2)
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, out: Tensor, adjoint: bool) -> None:
    def solve(b: Tensor, out: Tensor) -> None:
        torch.linalg.lu_solve(lu, pivots, b, adjoint=adjoint, out=out)

    solve_sharing(solve, lu, b, out)
