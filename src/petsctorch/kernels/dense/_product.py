"""Products of blocks."""

import math

import torch
from torch import Tensor

from petsctorch.kernels.checks import require_broadcast, require_matrices, shape_error
from petsctorch.kernels.dense._protocol import PRODUCT
from petsctorch.kernels.dense._routine import Routine
from petsctorch.kernels.results import Result, applied_result, given


def bmm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Multiply blocks (..., m, n) by blocks (..., n, k). Unlike torch.bmm's, batches broadcast."""
    return _BMM((input, mat2), (), given(out))[0]


def outer_sum(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """Return `left @ right.mH`, summed to the shape of `like` with no block made per term."""
    batch = applied_result(left, right)[0].shape[:-2]
    left, right = left.expand(*batch, -1, -1), right.conj().expand(*batch, -1, -1)
    dims = len(batch)
    own = [1] * (dims + 2 - like.dim()) + list(like.shape[:-2])
    summed = [d for d in range(dims) if own[d] == 1]
    first = dims + 1 - len(summed)
    places = list(range(first, dims + 1))
    left, right = left.movedim(summed, places), right.movedim(summed, places)
    # `flatten` would break autograd's batched gradients, which have no rule for it.
    terms = math.prod(left.shape[first:])
    left, right = (
        left.reshape(*left.shape[:first], terms),
        right.reshape(*right.shape[:first], terms),
    )
    return bmm(left, right.mT).reshape(like.shape)


class _Bmm(Routine):
    name, family = "bmm", PRODUCT
    tensors = ("a", "b")
    in_place = False

    def require_valid(self, a: Tensor, b: Tensor) -> None:
        require_matrices(self.name, a, b)
        if a.shape[-1] != b.shape[-2]:
            raise shape_error(self.name, "as many rows on the right as columns on the left", a, b)
        require_broadcast(self.name, a, b)

    def size(self, a: Tensor, b: Tensor) -> int:
        # BLAS catches up sooner on a matrix than on a vector.
        return max(*a.shape[-2:], 4 * b.shape[-1] // 3)

    def results(self, a: Tensor, b: Tensor) -> tuple[Result, ...]:
        return applied_result(a, b, by_columns=False)

    def plain(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.matmul(a, b)

    def gradients(
        self, needed: list[bool], grad: Tensor, a: Tensor, b: Tensor, product: Tensor
    ) -> tuple[Tensor | None, ...]:
        return (
            outer_sum(grad, b, a) if needed[0] else None,
            outer_sum(a.mH, grad.mH, b) if needed[1] else None,
        )


_BMM = _Bmm()
