"""Smooth a level with BlockILU's factors of each rank's own points."""

import torch

from petsctorch.grid.layout import Layout
from petsctorch.kernels.errors import SingularBlockError
from petsctorch.kernels.ilu import BlockFactors, Method
from petsctorch.kernels.multigrid import Corrector, Operator
from petsctorch.solvers.mat.stencil.pieces import Pieces
from petsctorch.solvers.pc.block_ilu import factor_stencil


class ILUSmoother(Corrector):
    """Unlike the other smoothers, it depends on the partition, and may keep index arrays."""

    def __init__(self, operator: Operator, layout: Layout) -> None:
        is_narrow = operator.links.data.dtype == torch.float32
        method = Method(precision="adaptive" if is_narrow else "full")
        self._factors = BlockFactors(operator.pattern.size, operator.sums.data, method)
        self._layout = layout
        super().__init__(operator, self._factors.solve)

    @property
    def nbytes(self) -> int:
        return super().nbytes + (self._factors.nbytes if self._layout.points else 0)

    def factor(self) -> bool:
        """Say whether all pivots have an inverse. Not collective."""
        if not self._layout.points:
            return True
        coefficients = self._operator.coefficients()
        try:
            pieces = Pieces(self._layout, coefficients)
            factor_stencil(self._factors, self._layout, pieces, coefficients)
        except SingularBlockError:
            return False
        return True
