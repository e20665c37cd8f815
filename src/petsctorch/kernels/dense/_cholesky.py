"""Cholesky factors and their solve."""

import torch
from torch import Tensor

from petsctorch.kernels.checks import require_square
from petsctorch.kernels.dense._product import bmm, outer_sum
from petsctorch.kernels.dense._protocol import CHOLESKY
from petsctorch.kernels.dense._routine import Routine
from petsctorch.kernels.dense._triangular import solve_triangular
from petsctorch.kernels.results import given


def cholesky(A: Tensor, *, upper: bool = False, out: Tensor | None = None) -> Tensor:
    """Factor blocks (..., n, n) as LLᴴ, or as UᴴU if `upper`; `out` may be A.

    Only that triangle of A is read. Raises SingularBlockError, with the indices of all blocks
    that are not positive definite or not finite.
    """
    if upper:
        require_square("cholesky", A)
    return _FACTOR.transposing((A,), (True,), given(out), upper)[0]


def cholesky_ex(
    A: Tensor, *, upper: bool = False, out: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Return `cholesky(A)` and `info` (...), non-zero for a failed block, without raising."""
    if upper:
        require_square("cholesky", A)
    factor, info = _FACTOR.transposing((A,), (False,), given(out, 2), upper)
    return factor, info


def cholesky_solve(
    B: Tensor, L: Tensor, upper: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Solve AX = B for B (..., n, k), given `cholesky(A, upper=upper)`; `out` may be B."""
    if upper:
        require_square("cholesky_solve", L, B)
    return _SOLVE((L.mH if upper else L, B), (), given(out))[0]


class _Cholesky(Routine):
    name, family = "cholesky", CHOLESKY
    tensors, returns = ("a",), 2
    fault = "not positive definite or not finite"

    def plain(self, a: Tensor) -> Tensor:
        return torch.linalg.cholesky_ex(a)[0]

    def gradients(
        self, needed: list[bool], grad: Tensor, a: Tensor, lower: Tensor, info: Tensor
    ) -> tuple[Tensor | None, ...]:
        # Like torch's, this is the gradient among Hermitian matrices.
        half = bmm(lower.mH, grad).tril()
        middle = 0.5 * (half + half.tril(-1).mH)
        halfway = solve_triangular(lower.mH, middle, upper=True)
        return (solve_triangular(lower, halfway, upper=False, left=False),)


class _CholeskySolve(Routine):
    name, family = "cholesky_solve", CHOLESKY
    tensors = ("lower", "b")

    def plain(self, lower: Tensor, b: Tensor) -> Tensor:
        halfway = torch.linalg.solve_triangular(lower, b, upper=False)
        return torch.linalg.solve_triangular(lower.mH, halfway, upper=True)

    def gradients(
        self, needed: list[bool], grad: Tensor, lower: Tensor, b: Tensor, x: Tensor
    ) -> tuple[Tensor | None, ...]:
        to_b, to_lower = cholesky_solve(grad, lower), None
        if needed[0]:
            to_a = -outer_sum(to_b, x, lower)
            to_lower = bmm(to_a + to_a.mH, lower.tril()).tril()
        return to_lower, to_b.sum_to_size(b.shape)


_FACTOR = _Cholesky()
_SOLVE = _CholeskySolve()
