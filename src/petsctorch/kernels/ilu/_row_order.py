"""Renumber block rows so that those a sweep may take together lie together."""

from typing import Any

import numpy as np
import scipy.sparse
import torch

from petsctorch.codegen.cpu.compiler import Kernel, specialised
from petsctorch.kernels.ilu._split_rows import Pattern, SplitRows, sorted_pattern


class RowOrder:
    """Rows by level, which leaves the factors as they are, or by colour, which changes them.

    No two rows from `edges[g]` to `edges[g + 1]` are coupled. `order` lists the rows' old numbers.
    """

    def __init__(self, pattern: Pattern, *, colours: bool) -> None:
        count = pattern.starts.shape[1] - 1
        rows, columns = pattern.rows(), pattern.columns.long()
        # A chain of dependent steps, so the host does it, once for each pattern.
        later, earlier = (pick(rows, columns).cpu().numpy() for pick in (torch.max, torch.min))
        graph = scipy.sparse.csr_array(
            (np.ones(len(later), bool), (later, earlier)), (count, count)
        )
        groups = np.empty(count, np.int64)
        _grouping()(graph.indptr, graph.indices, colours, groups, np.full(count + 1, -1))
        self.edges: list[int] = [0, *np.bincount(groups).cumsum().tolist()]
        self.order = torch.from_numpy(groups.argsort(kind="stable")).to(rows.device)
        places = self.order.argsort()
        self.pattern, slots = sorted_pattern(places[rows], places[columns], count)
        self._sources = slots.argsort().to(self.pattern.columns.dtype)

    @property
    def nbytes(self) -> int:
        return self.order.nbytes + self._sources.nbytes + self.pattern.nbytes

    def renumbered(self, rows: SplitRows) -> SplitRows:
        """Return a copy of a matrix in this order."""
        return SplitRows(self.pattern, rows.couplings[self._sources], rows.diagonal[self.order])


@specialised
def _grouping() -> Kernel:
    def kernel(starts: Any, earlier: Any, colours: bool, groups: Any, barred_for: Any) -> None:
        for row in range(len(groups)):
            level = colour = 0
            for k in range(starts[row], starts[row + 1]):
                level = max(level, groups[earlier[k]] + 1)
                barred_for[groups[earlier[k]]] = row
            while barred_for[colour] == row:
                colour += 1
            groups[row] = colour if colours else level

    return kernel
