"""Inverses."""

import torch
from torch import Tensor

from petsctorch.kernels.dense._product import bmm
from petsctorch.kernels.dense._protocol import INVERSE
from petsctorch.kernels.dense._routine import Routine
from petsctorch.kernels.lapack import inv_ex
from petsctorch.kernels.results import given


def inverse(A: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Invert blocks (..., n, n) by LU with partial pivoting; `out` may be A.

    Raises SingularBlockError, with the indices of all singular or non-finite blocks.
    """
    return _INVERSE((A,), (True,), given(out))[0]


def inverse_ex(A: Tensor, *, out: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """Return `inverse(A)` and `info` (...), non-zero for a failed block, without raising."""
    inverses, info = _INVERSE((A,), (False,), given(out, 2))
    return inverses, info


def invert_in_any_units(blocks: Tensor) -> bool:
    """Overwrite a stack with its inverses, pivoted as in the operators. Say whether all exist."""
    info = torch.empty(blocks.shape[:-2], dtype=torch.int32, device=blocks.device)
    INVERSE.pick(blocks, blocks.shape[-1]).invert_in_any_units(blocks, blocks, info)
    return not info.any()


class _Inverse(Routine):
    name, family = "inverse", INVERSE
    tensors, returns = ("a",), 2
    fault = "singular or not finite"

    def plain(self, a: Tensor) -> Tensor:
        return inv_ex(a)[0]

    def gradients(
        self, needed: list[bool], grad: Tensor, a: Tensor, inverses: Tensor, info: Tensor
    ) -> tuple[Tensor | None, ...]:
        return (-bmm(inverses.mH, bmm(grad, inverses.mH)),)


_INVERSE = _Inverse()
