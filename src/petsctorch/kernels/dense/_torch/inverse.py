"""Inverses by torch's own routine."""

from torch import Tensor

from petsctorch.kernels.dense._protocol import failures_for
from petsctorch.kernels.dense._torch.pieces import piecewise
from petsctorch.kernels.lapack import inv_ex
from petsctorch.kernels.pivot_order import invert


@piecewise("any", "by columns", "number", workspace=1)
def inverse(a: Tensor, out: Tensor, info: Tensor) -> None:
    # Torch fills `out` with the identity before it reads a.
    source = a.clone() if a.data_ptr() == out.data_ptr() else a
    inv_ex(source, (out, info))
    # A block with an infinite pivot has a finite inverse, and a finite one may overflow.
    failures_for(a).flag_non_finite(source, "all", info)
    failures_for(a).flag_non_finite(out, "first row", info)


def invert_in_any_units(a: Tensor, out: Tensor, info: Tensor) -> None:
    blocks = a.flatten(0, -3)
    inverses, zero_pivots = invert(blocks)
    is_finite = (blocks.isfinite() & inverses.isfinite()).flatten(1).all(1)
    info.copy_(zero_pivots.where(is_finite, -1).view(info.shape))
    out.copy_(inverses.view(out.shape))
