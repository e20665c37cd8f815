"""What each back end of this family provides.

A kernel writes into the results that it is given, which have the whole batch's shape; the inputs'
batches broadcast to it. All tensors may have any strides, and none is empty. Blocks are
(..., n, n), right-hand sides (..., n, k), int32 pivots (..., n) and int32 `info` (...), which is
0 for success, the position from 1 of a bad pivot, or -1 for a NaN or an infinity. Except in a
product, the first result may be the last input.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

from torch import Tensor

from petsctorch.codegen.backends import backend_for
from petsctorch.kernels.dispatch import Implementations


class TriangularKernels(Protocol):
    def solve_triangular(self, a: Tensor, b: Tensor, out: Tensor, upper: bool, unit: bool) -> None:
        """Solve with one triangle of a, whose diagonal counts as 1 if `unit`."""


class LUKernels(Protocol):
    def lu_factor(self, a: Tensor, lu: Tensor, pivots: Tensor, info: Tensor) -> None:
        """Factor as LAPACK's getrf does."""

    def lu_solve(self, lu: Tensor, pivots: Tensor, b: Tensor, out: Tensor, adjoint: bool) -> None:
        """Solve with A, or with Aᴴ if `adjoint`."""


class CholeskyKernels(Protocol):
    def cholesky(self, a: Tensor, out: Tensor, info: Tensor) -> None:
        """Write the L of A = L Lᴴ, with zeros above it, from a's lower triangle."""

    def cholesky_solve(self, lower: Tensor, b: Tensor, out: Tensor) -> None:
        """Solve with L Lᴴ."""


class InverseKernels(Protocol):
    def inverse(self, a: Tensor, out: Tensor, info: Tensor) -> None:
        """Invert, with partial pivoting. An inverse that overflows gets an `info` of -1."""

    def invert_in_any_units(self, a: Tensor, out: Tensor, info: Tensor) -> None:
        """Invert with the pivots of `kernels/pivot_order.py`. A failure's `info` is not 0."""


class ProductKernels(Protocol):
    def bmm(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        """Multiply blocks (..., m, n) by blocks (..., n, k)."""


Part = Literal["diagonal", "first row", "all"]


class FailureKernels(Protocol):
    def flag_non_finite(self, blocks: Tensor, part: Part, info: Tensor) -> None:
        """Turn an `info` of 0 into -1 for each block with a NaN or an infinity.

        The caller knows that one would show in `part`, so the rest need not be read.
        """

    def any_failed(self, info: Tensor) -> bool:
        """Return whether a contiguous `info` is not all 0."""


@runtime_checkable
class Bindable(Protocol):
    """A kernel that can do its planning once, for many calls."""

    def bind(self, tensors: Sequence[Tensor], flags: tuple[bool, ...]) -> Callable[..., None]:
        """Return the kernel, without flags, for any tensors that are laid out as these are."""


@runtime_checkable
class NeedsScratch(Protocol):
    """A kernel that allocates. The fast back ends don't, whatever the strides."""

    def scratch(self, *tensors: Tensor) -> tuple[int, int]:
        """Return the bytes of workspace and of hidden copies that a call holds at its peak."""


_MODULES = f"{__package__}._{{}}"

TRIANGULAR = Implementations[TriangularKernels](f"{_MODULES}.triangular", cpu=32, triton=32)
LU = Implementations[LUKernels](f"{_MODULES}.lu", cpu=32, triton=32)
CHOLESKY = Implementations[CholeskyKernels](f"{_MODULES}.cholesky", cpu=32, triton=32)
INVERSE = Implementations[InverseKernels](f"{_MODULES}.inverse", cpu=32, triton=32)
PRODUCT = Implementations[ProductKernels](f"{_MODULES}.product", cpu=16, triton=16)
_FAILURES = Implementations[FailureKernels](f"{_MODULES}.failures")


def failures_for(like: Tensor) -> FailureKernels:
    """Pick by the device alone, since the CPU's checks take any size and dtype."""
    return _FAILURES.of("cpu" if backend_for(like) == "cpu" else "torch")


if TYPE_CHECKING:
    import petsctorch.kernels.dense._cpu.cholesky
    import petsctorch.kernels.dense._cpu.failures
    import petsctorch.kernels.dense._cpu.inverse
    import petsctorch.kernels.dense._cpu.lu
    import petsctorch.kernels.dense._cpu.product
    import petsctorch.kernels.dense._cpu.triangular
    import petsctorch.kernels.dense._torch.cholesky
    import petsctorch.kernels.dense._torch.failures
    import petsctorch.kernels.dense._torch.inverse
    import petsctorch.kernels.dense._torch.lu
    import petsctorch.kernels.dense._torch.product
    import petsctorch.kernels.dense._torch.triangular
    import petsctorch.kernels.dense._triton.cholesky
    import petsctorch.kernels.dense._triton.inverse
    import petsctorch.kernels.dense._triton.lu
    import petsctorch.kernels.dense._triton.product
    import petsctorch.kernels.dense._triton.triangular  # noqa: F401
    from petsctorch.kernels.dense import _cpu, _torch, _triton

    _solves: list[TriangularKernels] = [_torch.triangular, _cpu.triangular, _triton.triangular]
    _lus: list[LUKernels] = [_torch.lu, _cpu.lu, _triton.lu]
    _choleskys: list[CholeskyKernels] = [_torch.cholesky, _cpu.cholesky, _triton.cholesky]
    _inverses: list[InverseKernels] = [_torch.inverse, _cpu.inverse, _triton.inverse]
    _checks: list[FailureKernels] = [_torch.failures, _cpu.failures]
    _products: list[ProductKernels] = [_torch.product, _cpu.product, _triton.product]
