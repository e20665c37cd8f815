"""A stencil's terms, planned for the back end that suits them."""

from collections.abc import Sequence

from torch import Tensor

from petsctorch.kernels.coefficients import Term
from petsctorch.kernels.stencil._protocol import STENCIL


class StencilProduct:
    """The product of `terms` with arrays of these (z, y, x, n) `shapes`, which are like `like`.

    It shares the coefficients' memory, and so follows changes that are made in place.
    """

    def __init__(
        self, terms: Sequence[Term], shapes: Sequence[tuple[int, ...]], like: Tensor
    ) -> None:
        self._kernels = STENCIL.pick(like, shapes[0][-1])
        self._plan = self._kernels.prepare(terms, shapes)

    def multiply(self, sources: Sequence[Tensor], out: Tensor) -> None:
        """Set `out` to the sum of the terms. All arrays are contiguous, and `out` overlaps none."""
        self._kernels.multiply(self._plan, sources, out)
