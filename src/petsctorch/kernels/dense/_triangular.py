"""Triangular solves."""

import torch
from torch import Tensor

from petsctorch.kernels.checks import require_square
from petsctorch.kernels.dense._product import outer_sum
from petsctorch.kernels.dense._protocol import TRIANGULAR
from petsctorch.kernels.dense._routine import Routine, is_rehearsal
from petsctorch.kernels.errors import raise_for_failed
from petsctorch.kernels.interception import is_intercepted
from petsctorch.kernels.results import given

_LARGEST_FAST, _REAL = TRIANGULAR.largest["cpu"], (torch.float32, torch.float64)


def solve_triangular(
    A: Tensor,
    B: Tensor,
    *,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
    check_errors: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Solve AX = B, or XA = B if not `left`, for triangles (..., n, n); `out` may be B.

    Only the triangle is read, and its diagonal only if not `unitriangular`. As in torch, a zero
    on it gives infinities, unless `check_errors` asks for a SingularBlockError instead.
    """
    if out is None and left and not check_errors and _needs_nothing_of_ours(A, B):
        return torch.linalg.solve_triangular(A, B, upper=upper, unitriangular=unitriangular)
    if check_errors or not left:
        require_square("solve_triangular", A, B, left)
    if check_errors and not is_rehearsal():
        _require_regular(A.detach(), upper, unitriangular)
    flags = (bool(upper) == bool(left), bool(unitriangular))
    return _SOLVE.transposing((A if left else A.mT, B), flags, given(out), not left)[0]


def _needs_nothing_of_ours(a: Tensor, b: Tensor) -> bool:
    """Recognise a valid solve of one column, past the fast path, that torch does with no copy."""
    if type(a) is not Tensor or type(b) is not Tensor or torch.compiler.is_compiling():
        return False
    shape = a.shape
    return (
        len(shape) > 1
        and shape[-2] == shape[-1] > _LARGEST_FAST
        and b.shape == (*shape[:-1], 1)
        and a.dtype is b.dtype
        and a.dtype in _REAL
        and a.is_cpu is b.is_cpu is True
        and (a.is_contiguous() or a.mT.is_contiguous())
        and not (is_rehearsal() or is_intercepted((a, b)))
    )


def _require_regular(a: Tensor, upper: bool, unit: bool) -> None:
    n = a.shape[-1]
    failed = a.new_zeros(a.shape[:-2], dtype=torch.bool)
    # Row by row, so that no copy of the stack is made.
    for i in range(n):
        row = a[..., i, i + unit :] if upper else a[..., i, : i + 1 - unit]
        failed |= ~row.isfinite().all(-1)
        if not unit:
            failed |= a[..., i, i] == 0
    raise_for_failed(failed)


class _SolveTriangular(Routine):
    name, family = "solve_triangular", TRIANGULAR
    tensors, flags = ("a", "b"), ("upper", "unit")

    def plain(self, a: Tensor, b: Tensor, upper: bool, unit: bool) -> Tensor:
        return torch.linalg.solve_triangular(a, b, upper=upper, unitriangular=unit)

    def gradients(
        self,
        needed: list[bool],
        grad: Tensor,
        a: Tensor,
        b: Tensor,
        x: Tensor,
        upper: bool,
        unit: bool,
    ) -> tuple[Tensor | None, ...]:
        to_b = solve_triangular(a.mH, grad, upper=not upper, unitriangular=unit)
        to_a = None
        if needed[0]:
            full = -outer_sum(to_b, x, a)
            to_a = full.triu(int(unit)) if upper else full.tril(-int(unit))
        return to_a, to_b.sum_to_size(b.shape)


_SOLVE = _SolveTriangular()
