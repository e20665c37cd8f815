"""Read a Mat into an Operator, whose axes and ranks are still the Mat's own."""

import numpy as np
import torch
from petsc4py import PETSc

from petsctorch.bridge.mat import other_columns, owned_columns, require_blocks_within
from petsctorch.grid.layout import Layout, describe_coordinates
from petsctorch.kernels.multigrid import (
    REACH,
    Key,
    Operator,
    Pattern,
    SparsePart,
    Triple,
    has_steep_jumps,
    read_rows,
    read_stencil,
    stencil_pattern,
    unfit_point,
)
from petsctorch.runtime.together import failing_together
from petsctorch.solvers.mat.stencil.product import stencil_of
from petsctorch.solvers.pc.base import Breakdown
from petsctorch.solvers.pc.grid import PERIODIC
from petsctorch.solvers.pc.multigrid.placement import Placement


class Reader:
    """Reads matrices with `size` rows at each point of `layout`. The methods are collective.

    A stored zero is no entry, so a DMDA's full blocks and box stencils cost only what they hold.
    """

    def __init__(self, layout: Layout, size: int, placement: Placement) -> None:
        self._layout, self._size, self._placement = layout, size, placement
        self._pattern = Pattern.of(size, ())
        self._operator: Operator | None = None
        self._is_wide = False

    def read(self, mat: PETSc.Mat, precision: str) -> Operator:
        """Return the matrix with its ghosts: in the last call's Operator again, if it fits that."""
        comm = self._placement.comm
        if precision != "full" and not self._is_wide:
            operator = self._read(mat, torch.float32)
            operator.exchange()
            is_steep = precision == "adaptive" and has_steep_jumps(operator)
            if not comm.allreduce(is_steep or unfit_point(operator) is not None):
                return operator
            del operator
        operator = self._read(mat, torch.float64)
        operator.exchange()
        with failing_together(comm):
            if (point := unfit_point(operator)) is not None:
                raise Breakdown(f"a row is zero or not finite at {self.describe(point)}")
        self.widen()  # Trying float32 again would make new levels at each set-up.
        return operator

    def widen(self) -> None:
        """Keep the links in float64 from now on."""
        self._is_wide = True

    def forget_operator(self) -> None:
        self._operator = None

    def describe(self, point: Triple) -> str:
        """Name a point of the whole grid, and its rows."""
        dim, size = len(self._layout.sizes), self._size
        first = int(self._layout.numbers(point[:dim])) * size
        rows = f"rows {first} to {first + size - 1}" if size > 1 else f"row {first}"
        return f"{describe_coordinates(point[:dim])}, {rows}"

    def _read(self, mat: PETSc.Mat, dtype: torch.dtype) -> Operator:
        space = self._placement.space
        if stencil := stencil_of(mat):
            entries = {
                Key((*offset, 0, 0)[:3], i, j): values.to(space.device)
                for (offset, i, j), values in stencil.entries().items()
            }
            self._pattern = stencil_pattern(entries, self._size, space)
            operator = self._room(dtype)
            read_stencil(entries, operator)
            return operator
        parts = self._parts(mat)
        if not self._pattern.links:
            # One line's pattern is mostly that of all, which then need only one pass.
            self._learn(read_rows(parts, self._room(dtype), sample=True), mat)
        while self._learn(read_rows(parts, operator := self._room(dtype)), mat):
            del operator
        return operator

    def _room(self, dtype: torch.dtype) -> Operator:
        """Return an Operator of zeros for the pattern."""
        last = self._operator
        if last and last.fits(self._placement.space, self._pattern, dtype):
            last.links.data.zero_()
            last.sums.data.zero_()
            return last
        self._operator = last = None
        self._operator = Operator(self._placement.space, self._pattern, dtype)
        return self._operator

    def _learn(self, missed: dict[Key | None, int], mat: PETSc.Mat) -> bool:
        """Add what any rank has missed to the pattern, and say whether there was any."""
        comm = self._placement.comm
        with failing_together(comm):
            if None in missed:
                point = tuple(int(c[0]) for c in self._layout.coordinates(np.array([missed[None]])))
                raise ValueError(
                    f"Multigrid needs a stencil that reaches at most {REACH} points, but on a grid "
                    f"of {self._layout.sizes} it goes further at {self.describe(point)}; check the "
                    f"grid's sizes, and {PERIODIC.flag()} if no DMDA gives them"
                )
        if keys := comm.allreduce({key for key in missed if key}, op=set.union):
            self._pattern = Pattern.of(self._size, self._pattern.keys | keys)
        return bool(keys)

    def _parts(self, mat: PETSc.Mat) -> list[SparsePart]:
        block = require_blocks_within(mat, self._size)
        device, layout = self._placement.device, self._placement.layout
        owned = owned_columns(mat, device)
        parts = [SparsePart(owned.starts, owned.columns, owned.values, None)]
        if others := other_columns(mat, device):
            rows, columns = others
            points, unknowns = np.divmod(columns.cpu().numpy().astype(np.int64) * block, self._size)
            places = zip(layout.coordinates_of(points), layout.ranges, strict=True)
            table = np.stack([*(at - start for at, (start, _) in places), unknowns], axis=1)
            parts.append(
                SparsePart(rows.starts, rows.columns, rows.values, torch.from_numpy(table))
            )
        return parts
