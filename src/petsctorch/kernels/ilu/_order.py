"""Renumber block rows so that those a sweep may take together lie together."""

import numpy as np
import torch

from petsctorch.kernels.ilu._rows import BlockRows, Pattern, sorted_pattern


class RowOrder:
    """Rows by level, which leaves the factors as they are, or by colour, which changes them.

    No two rows from `edges[g]` to `edges[g + 1]` are coupled. `order` lists the rows' old numbers.
    """

    def __init__(self, pattern: Pattern, *, colours: bool) -> None:
        # The other kernels for a GPU need neither SciPy nor LLVM.
        from petsctorch.kernels.ilu._cpu.grouping import groups_of

        count = pattern.starts.shape[1] - 1
        rows, columns = pattern.rows(), pattern.columns.long()
        # A chain of dependent steps, so the host does it, once for each pattern.
        later, earlier = (pick(rows, columns).cpu().numpy() for pick in (torch.max, torch.min))
        groups = groups_of(later, earlier, count, colours)
        self.edges: list[int] = [0, *np.bincount(groups).cumsum().tolist()]
        self.order = torch.from_numpy(groups.argsort(kind="stable")).to(rows.device)
        places = self.order.argsort()
        self.pattern, slots = sorted_pattern(places[rows], places[columns], count)
        self._sources = slots.argsort().to(self.pattern.columns.dtype)

    @property
    def nbytes(self) -> int:
        return self.order.nbytes + self._sources.nbytes + self.pattern.nbytes

    def renumbered(self, rows: BlockRows) -> BlockRows:
        """Return a copy of a matrix in this order."""
        return BlockRows(self.pattern, rows.couplings[self._sources], rows.diagonal[self.order])
