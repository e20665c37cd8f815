"""Products of blocks by torch's own routines."""

import torch
from torch import Tensor

from petsctorch.kernels.dense._torch.pieces import piecewise


@piecewise("dense", "dense", "dense", factors=2)
def bmm(a: Tensor, b: Tensor, out: Tensor) -> None:
    if out.dim() == a.dim() == b.dim() == 3 and out.size(0) == a.size(0) == b.size(0):
        torch.bmm(a, b, out=out)
    elif a.shape[:-2] != b.shape[:-2] or a.shape[:-2] != out.shape[:-2]:
        # Unlike matmul, einsum never expands a broadcast operand.
        out.copy_(torch.einsum("...ij,...jk->...ik", a, b))
    elif out.is_contiguous():
        torch.matmul(a, b, out=out)
    elif out.mT.is_contiguous():
        torch.matmul(b.mT, a.mT, out=out.mT)
    else:
        out.copy_(a @ b)
