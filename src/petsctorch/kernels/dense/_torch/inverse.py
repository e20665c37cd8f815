"""Inverses by torch's own routine."""

from torch import Tensor

from petsctorch.kernels.dense._protocol import failures_for
from petsctorch.kernels.dense._torch.pieces import piecewise
from petsctorch.kernels.lapack import inv_ex


@piecewise("any", "by columns", "number", workspace=1)
def inverse(a: Tensor, out: Tensor, info: Tensor) -> None:
    # Torch fills `out` with the identity before it reads a.
    source = a.clone() if a.data_ptr() == out.data_ptr() else a
    inv_ex(source, (out, info))
    # A block with an infinite pivot has a finite inverse, and a finite one may overflow.
    failures_for(a).flag_non_finite(source, "all", info)
    failures_for(a).flag_non_finite(out, "first row", info)
