"""Inverses by torch's LU and its solve."""

import torch
from torch import Tensor

from petsctorch.kernels._torch.lu import factor_into
from petsctorch.kernels._torch.pieces import flag_non_finite, piecewise


@piecewise("any", "by columns", "number", workspace=1)
def inverse(a: Tensor, out: Tensor, info: Tensor) -> None:
    # These are torch.linalg.inv's steps. Taking them here shows whether the factors are finite.
    lu, pivots = a.new_empty(a.shape).mT, info.new_empty(a.shape[:-1])
    factor_into(a, lu, pivots, info)
    identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    torch.linalg.lu_solve(lu, pivots, identity, out=out)
    # The first row depends on all others, so it shows any overflow.
    flag_non_finite(out.select(-2, 0), info)
