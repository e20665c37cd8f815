"""Factors that are made once and applied often, in whichever storage suits the matrix."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from petsctorch.kernels.coefficients import Term
from petsctorch.kernels.ilu._compressed import CompressedFactors
from petsctorch.kernels.ilu._protocol import Beyond, Method
from petsctorch.kernels.ilu._star import Coefficients, StarFactors, is_star


class BlockFactors:
    """The factors of matrices that share one pattern of blocks of `size`, for vectors like `like`.

    They share no memory with the matrix. An update raises SingularBlockError for the first block
    row that is singular, even if only to rounding, or not finite.
    """

    def __init__(self, size: int, like: Tensor, method: Method) -> None:
        self.size, self._like, self._method = size, like.new_empty(0), method
        self._stored: CompressedFactors | StarFactors = CompressedFactors(size, like, method)

    def update_from_rows(
        self, starts: Tensor, columns: Tensor, values: Tensor, outside: Sequence[Tensor] = ()
    ) -> None:
        """Factor compressed rows of (count, s, s) blocks stored by columns; s divides `size`.

        `outside` is three such arrays for other ranks' columns, which only modified ILU uses.
        """
        self._compressed().update_from_rows(starts, columns, values, outside)

    def update_from_terms(self, terms: Sequence[Term], shape: tuple[int, ...]) -> None:
        """Factor the stencil of terms on a (z, y, x) array of blocks, which is their source 0."""
        terms = [t._replace(coefficient=t.coefficient.to(self._like.device)) for t in terms]
        self._compressed().update_from_terms(terms, shape)

    def update_from_stencil(
        self,
        terms: Sequence[Term],
        shape: tuple[int, ...],
        coefficients: Coefficients,
        beyond: Sequence[tuple[Beyond, Beyond]],
    ) -> None:
        """The same, given also the terms' coefficients by (x[, y[, z]]) offset.

        `beyond` says what lies past the two ends of each of the grid's axes, in that order.
        """
        ends = [Beyond.NOTHING] * 2 * (3 - len(beyond)) + [e for pair in beyond[::-1] for e in pair]
        if self._method.colours or not is_star(coefficients, shape, ends, self.size, self._like):
            self.update_from_terms(terms, shape)
            return
        if not isinstance(self._stored, StarFactors):
            self._stored = StarFactors(self.size, shape, ends, self._method)
        self._stored.update(coefficients)

    def _compressed(self) -> CompressedFactors:
        if not isinstance(self._stored, CompressedFactors):
            self._stored = CompressedFactors(self.size, self._like, self._method)
        return self._stored

    def solve(self, x: Tensor, out: Tensor, transpose: bool) -> None:
        """Write M⁻¹ x, or M⁻ᵀ x, into `out`. Both are flat and contiguous, and may be one."""
        self._stored.solve(x, out, transpose)

    @property
    def kind(self) -> int:
        """The kind, as in `coefficients.py`, in which the couplings are stored."""
        return self._stored.kind

    @property
    def steps(self) -> int:
        """The number of levels or colours, or 0 for sweeps row by row in natural order."""
        return self._stored.steps

    def rows_by_storage(self) -> Counter[torch.dtype]:
        """Return how many block rows are stored in each dtype."""
        return self._stored.rows_by_storage()

    @property
    def nbytes(self) -> int:
        return self._stored.nbytes
