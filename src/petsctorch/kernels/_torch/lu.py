"""LU and its solve by torch's own routines."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from petsctorch.kernels._torch.pieces import flag_non_finite, piecewise, solve_sharing

# From this size MKL starts threads inside torch's own, and then hangs or returns wrong pivots.
_NESTED_THREADS_SIZE = 150


def call_lapack(routine: Callable[..., Any], a: Tensor, out: tuple[Tensor, ...]) -> None:
    """Call `routine(a, out=out)`, which factors by LU and ends its results with `info`."""
    if a.size(-1) >= _NESTED_THREADS_SIZE and a.is_cpu and torch.get_num_threads() > 1:
        for i in np.ndindex(*out[-1].shape):
            routine(a[i], out=tuple(result[i] for result in out))
    else:
        routine(a, out=out)


@piecewise("any", "by columns", "vector", "number")
def lu_factor(a: Tensor, lu: Tensor, pivots: Tensor, info: Tensor) -> None:
    call_lapack(torch.linalg.lu_factor_ex, a, (lu, pivots, info))
    # Any NaN or infinity reaches the diagonal.
    flag_non_finite(lu.diagonal(0, -2, -1), info)


@piecewise("by columns", "vector", "any", "by columns", factors=2)
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, out: Tensor, adjoint: bool) -> None:
    def solve(b: Tensor, out: Tensor) -> None:
        torch.linalg.lu_solve(lu, pivots, b, adjoint=adjoint, out=out)

    solve_sharing(solve, lu, b, out)
