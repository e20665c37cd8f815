"""LU factors with partial pivoting, and their solve."""

import torch
from torch import Tensor

from petsctorch.kernels import lapack
from petsctorch.kernels.checks import require_square, shape_error
from petsctorch.kernels.dense._product import bmm, outer_sum
from petsctorch.kernels.dense._protocol import LU
from petsctorch.kernels.dense._routine import Routine
from petsctorch.kernels.dense._triangular import solve_triangular
from petsctorch.kernels.results import Result, dense, factor_results, given


def lu_factor(A: Tensor, *, out: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """Return LU (..., n, n) and pivots (..., n) in LAPACK's format; `out[0]` may be A.

    Raises SingularBlockError, with the indices of all singular or non-finite blocks.
    """
    lu, pivots, _ = _FACTOR((A,), (True,), given(out, 2))
    return lu, pivots


def lu_factor_ex(
    A: Tensor, *, out: tuple[Tensor, Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `lu_factor(A)` and `info` (...), non-zero for a failed block, without raising."""
    lu, pivots, info = _FACTOR((A,), (False,), given(out, 3))
    return lu, pivots, info


def lu_solve(
    LU: Tensor,
    pivots: Tensor,
    B: Tensor,
    *,
    left: bool = True,
    adjoint: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Solve AX = B, or XA = B if not `left`, with Aᴴ for A if `adjoint`; `out` may be B."""
    if not left:
        require_square("lu_solve", LU, B, left)
    # XA = B is conj(A)ᴴ Xᵀ = Bᵀ.
    tensors = (LU if left else LU.conj(), pivots, B)
    return _SOLVE.transposing(tensors, (bool(adjoint) == bool(left),), given(out), not left)[0]


def _require_pivots(lu: Tensor, pivots: Tensor) -> None:
    if not isinstance(pivots, Tensor) or pivots.dtype != torch.int32:
        found = pivots.dtype if isinstance(pivots, Tensor) else type(pivots).__name__
        raise TypeError(f"lu_solve needs lu_factor's pivots, a tensor of int32; got {found}")
    if pivots.device != lu.device:
        raise ValueError(f"lu_solve needs one device; got {lu.device} and {pivots.device}")
    if pivots.shape != lu.shape[:-1]:
        raise shape_error("lu_solve", "one pivot for each row of LU", lu, pivots)


def _unpack(lu: Tensor, pivots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return P, L and U, whose product is A."""
    permutation = torch.lu_unpack(lu.detach(), pivots, unpack_data=False)[0]
    identity = torch.eye(lu.shape[-1], dtype=lu.dtype, device=lu.device)
    return permutation, lu.tril(-1) + identity, lu.triu()


class _LUFactor(Routine):
    name, family = "lu_factor", LU
    tensors, returns = ("a",), 3
    fault = "singular or not finite"

    def results(self, a: Tensor) -> tuple[Result, ...]:
        lu, info = factor_results(a)
        return lu, dense(a.shape[:-1], torch.int32), info

    def plain(self, a: Tensor) -> Tensor:
        return lapack.lu_factor_ex(a)[0]

    def gradients(
        self, needed: list[bool], grad: Tensor, a: Tensor, lu: Tensor, pivots: Tensor, info: Tensor
    ) -> tuple[Tensor | None, ...]:
        permutation, lower, upper = _unpack(lu, pivots)
        middle = bmm(lower.mH, grad).tril(-1) + bmm(grad, upper.mH).triu()
        middle = solve_triangular(lu.mH, middle, upper=True, unitriangular=True)
        return (bmm(permutation, solve_triangular(lu.mH, middle, upper=False, left=False)),)


class _LUSolve(Routine):
    name, family = "lu_solve", LU
    tensors, flags = ("lu", "pivots", "b"), ("adjoint",)

    def require_valid(self, lu: Tensor, pivots: Tensor, b: Tensor) -> None:
        require_square(self.name, lu, b)
        _require_pivots(lu, pivots)

    def plain(self, lu: Tensor, pivots: Tensor, b: Tensor, adjoint: bool) -> Tensor:
        return torch.linalg.lu_solve(lu, pivots, b, adjoint=adjoint)

    def gradients(
        self,
        needed: list[bool],
        grad: Tensor,
        lu: Tensor,
        pivots: Tensor,
        b: Tensor,
        x: Tensor,
        adjoint: bool,
    ) -> tuple[Tensor | None, ...]:
        to_b, to_lu = lu_solve(lu, pivots, grad, adjoint=not adjoint), None
        if needed[0]:
            permutation, lower, upper = _unpack(lu, pivots)
            to_a = -(outer_sum(x, to_b, lu) if adjoint else outer_sum(to_b, x, lu))
            to_product = bmm(permutation.mT, to_a)
            to_lu = bmm(to_product, upper.mH).tril(-1) + bmm(lower.mH, to_product).triu()
        return to_lu, None, to_b.sum_to_size(b.shape)


_FACTOR = _LUFactor()
_SOLVE = _LUSolve()
