"""A batch of block-tridiagonal systems along one axis of a grid."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from petsctorch.kernels.coefficients import (
    DIAGONAL_KIND,
    FULL_KIND,
    Term,
    added,
    as_coefficient,
    over_grid,
    promoted,
)
from petsctorch.kernels.errors import SingularBlockError
from petsctorch.kernels.lines._solver import LineSolver
from petsctorch.kernels.narrow import storage_dtypes
from petsctorch.kernels.operator import Operator
from petsctorch.kernels.pages import allocate
from petsctorch.kernels.stencil import StencilProduct

_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


class BlockTridiagonal(Operator):
    """(A x)[k] = lower[k] x[k − 1] + diagonal[k] x[k] + upper[k] x[k + 1] along `axis` of a grid.

    `diagonal` is (*grid, n, n), and vectors are (*grid, n). `lower` and `upper` are numbers, or
    have the grid's axes, 1 where they are constant, followed by nothing for a multiple of the
    identity, (n,) for a diagonal or (n, n). Unless the lines are `periodic`, lower[0] and
    upper[-1] are never read. `axis` counts the grid's axes alone.

    Elimination pivots within blocks but not between them, which is safe if the lines are block
    diagonally dominant or positive definite. `SingularBlockError` names the point where each
    line failed. Values are copied; with `keep_blocks=False` only for `solve`.
    """

    def __init__(
        self,
        lower: ArrayLike,
        diagonal: Tensor,
        upper: ArrayLike,
        *,
        axis: int = -1,
        periodic: bool = False,
        precision: str = "full",
        keep_blocks: bool = True,
    ) -> None:
        _check_diagonal(diagonal)
        self._grid, size = tuple(diagonal.shape[:-2]), diagonal.shape[-1]
        if not isinstance(axis, int | np.integer) or not -len(self._grid) <= axis < len(self._grid):
            raise ValueError(f"axis {axis!r} is not one of a grid of shape {self._grid}")
        storage_dtypes(precision, diagonal.dtype)
        super().__init__((*self._grid, size), diagonal.dtype, diagonal.device)
        self._axis, self._periodic = int(axis) % len(self._grid), periodic
        self._solver = LineSolver(
            self._grid, self._axis, size, periodic=periodic, precision=precision
        )
        self._keep_blocks = keep_blocks
        self._blocks: list[Tensor] = []
        self._plans: dict[bool, StencilProduct] = {}
        self.update(lower, diagonal, upper)

    @property
    def nbytes(self) -> int:
        return self._solver.nbytes + sum(values.nbytes for values in self._blocks)

    def update(self, lower: ArrayLike, diagonal: Tensor, upper: ArrayLike) -> None:
        """Take new values and factor them, in the same storage if their shapes are the same."""
        _check_diagonal(diagonal)
        expected = (*self._vector_shape, self._solver.size)
        if (diagonal.shape, diagonal.dtype, diagonal.device) != (expected, self.dtype, self.device):
            raise ValueError(
                f"diagonal must stay {expected}, {self.dtype}, on {self.device}; "
                f"got {tuple(diagonal.shape)}, {diagonal.dtype}, on {diagonal.device}"
            )
        given = self._coupling(lower, "lower"), diagonal, self._coupling(upper, "upper")
        self._track(*given)
        values = [part.detach().resolve_conj().resolve_neg() for part in given]
        self._failure: SingularBlockError | None = None
        if self._keep_blocks:
            values = self._keep(values)
        failed = self._solver.factor(*values)
        whole = self._solver.join()
        if len(failed) or len(whole):
            points = np.unravel_index(
                (failed if len(failed) else whole).sort()[0].tolist(), self._grid
            )
            places = np.stack(points, 1).tolist()
            indices = [place[0] if len(place) == 1 else tuple(place) for place in places]
            fault = "singular or not finite after elimination along its line"
            self._failure = SingularBlockError(
                indices, fault if len(failed) else "the start of a singular periodic line"
            )
            raise self._failure

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_plans": {}}  # They hold addresses.

    def _coupling(self, value: ArrayLike, name: str) -> Tensor:
        values = as_coefficient(value, name, self._grid, self._solver.size, self.dtype)
        return values.to(self.device, self.dtype)

    def _keep(self, values: list[Tensor]) -> list[Tensor]:
        axes = len(self._grid)
        # The product merges the grid's axes, so a coupling must be constant along all or none.
        values = [v if math.prod(v.shape[:axes]) == 1 else over_grid(v, self._grid) for v in values]
        if [v.shape for v in values] != [v.shape for v in self._blocks]:
            self._blocks = [allocate(v.shape, self.dtype, self.device) for v in values]
            self._plans = {}
        return [kept.copy_(new) for kept, new in zip(self._blocks, values, strict=True)]

    def _solve(self, b: Tensor, out: Tensor, transpose: bool) -> None:
        if self._failure:
            raise self._failure
        self._solver.solve(b, out, transpose)

    def _write_diagonal(self, out: Tensor) -> None:
        if not self._keep_blocks:
            raise RuntimeError("the diagonal needs the blocks, which keep_blocks=False dropped")
        axes, size = len(self._grid), self._solver.size
        lower, own, upper = self._blocks
        if self._periodic and self._grid[self._axis] == 1:
            own = added(added(lower, own, axes, size), upper, axes, size)
        out.view(self._vector_shape).copy_(own.diagonal(dim1=-2, dim2=-1))

    def _multiply(self, x: Tensor, out: Tensor, transpose: bool) -> None:
        if not self._keep_blocks:
            raise RuntimeError("multiply needs the blocks, which keep_blocks=False dropped")
        if not x.numel():
            return
        lines = self._solver.lines
        shape = (1, lines.outer, lines.length * lines.inner, self._solver.size)
        if transpose not in self._plans:
            terms = [term.transposed() if transpose else term for term in self._terms(*shape[1:3])]
            self._plans[transpose] = StencilProduct(terms, [shape], x)
        for column, result in [(x, out)] if x.ndim == 1 else zip(x.T, out.T, strict=True):
            direct = result.is_contiguous() and result.data_ptr() != column.data_ptr()
            target = result.view(shape) if direct else column.new_empty(shape)
            self._plans[transpose].multiply([column.contiguous().view(shape)], target)
            if not direct:
                result.copy_(target.view(-1))

    def _terms(self, outer: int, row: int) -> list[Term]:
        step = self._solver.lines.inner
        lower, diagonal, upper = (
            over_grid(v, self._grid).reshape(1, outer, row, *v.shape[len(self._grid) :])
            for v in self._blocks
        )
        # Along a row: the coefficient, its first and last place, and the first neighbour's.
        spans = [(diagonal, 0, row, 0), (lower, step, row, 0), (upper, 0, row - step, step)]
        if self._periodic:
            spans += [(lower, 0, step, row - step), (upper, row - step, row, 0)]
        return [
            Term(values[:, :, start:stop], (0, 0, start), 0, (0, 0, origin))
            for values, start, stop, origin in spans
            if start < stop
        ]

    def _plain_multiply(self, values: Sequence[Tensor], x: Tensor, transpose: bool) -> Tensor:
        axes, size, axis = len(self._grid), self._solver.size, self._axis
        vectors = x.reshape(*self._vector_shape, x.shape[1])
        position = torch.arange(self._grid[axis], device=x.device)
        total = torch.zeros_like(vectors)
        for shift, given in zip((-1, 0, 1), values, strict=True):
            coefficient = promoted(given, axes, DIAGONAL_KIND, size)
            if shift and not self._periodic:
                inside = position != (0 if shift < 0 else len(position) - 1)
                mask = inside.view(-1, *(1,) * (coefficient.ndim - axis - 1))
                coefficient = torch.where(mask, coefficient, 0)
            source = vectors if transpose else vectors.roll(-shift, axis)
            if coefficient.ndim == axes + FULL_KIND:
                term = (coefficient.mT if transpose else coefficient) @ source
            else:
                term = coefficient[..., None] * source
            total = total + (term.roll(shift, axis) if transpose else term)
        return total.reshape(x.shape)


def _check_diagonal(diagonal: Tensor) -> None:
    if not isinstance(diagonal, Tensor) or diagonal.dtype not in _DTYPES:
        given = diagonal.dtype if isinstance(diagonal, Tensor) else type(diagonal).__name__
        raise TypeError(f"diagonal must be a float32, float64 or complex tensor, not {given}")
    if diagonal.ndim < 3 or diagonal.shape[-1] != diagonal.shape[-2] or not diagonal.shape[-1]:
        raise ValueError(f"diagonal must be (*grid, n, n), not {tuple(diagonal.shape)}")
