"""The matrix of a rate's Jacobian, of which only what has changed is written again."""

import math
from collections.abc import Callable

import torch
from petsc4py import PETSc
from torch import Tensor

from petsctorch.models.pde.discretisation import Discretisation
from petsctorch.models.pde.row_sizes import write_row_sizes
from petsctorch.models.pde.setting import INERTIA, MASK, SHIFT, WEIGHTS
from petsctorch.runtime.together import lowest_rank
from petsctorch.solvers.mat.stencil.matrix import StencilMatrix
from petsctorch.solvers.mat.stencil.product import Stencil

# Takes v, what belongs on the diagonal, (cells or 1, n), and the cells' own blocks, to fill.
BlockWriter = Callable[[Tensor, Tensor, Tensor], bool]


class Jacobian:
    """Creation, `finish`, `become` and `destroy` are collective.

    Args:
        has_blocks: Leave the cells' own blocks to a reaction. The rate must then be linear, and
            couple no species.

    Attributes:
        matrix: The stencil matrix, or its AIJ copy if `assembled`.
        entries: Views of the stencil's entries.
    """

    def __init__(self, terms: Discretisation, *, assembled: bool, has_blocks: bool = False) -> None:
        self._evaluator = evaluator = terms.evaluator
        self._grid, n = terms.inputs.mesh.grid, terms.inputs.setting.species
        grid, like, pattern = self._grid, evaluator.windows[SHIFT], dict(evaluator.pattern)
        self._on_diagonal = [((0,) * grid.dim, i, i) for i in range(n)]
        # A linear rate's diagonal is kept, so that a new shift costs one sum.
        shape = pattern[self._on_diagonal[0]]
        self._diagonal = like.new_empty((*shape, n)) if evaluator.is_linear else None
        if has_blocks:
            pattern |= {((0,) * grid.dim, i, j): grid.shape for i in range(n) for j in range(n)}
        stencil = Stencil.from_pattern(grid._layout, n, pattern, like.device)
        self._stencil = stencil.become_context_of(StencilMatrix(), grid.comm)
        self.entries = targets = stencil.entries()
        self._blocks = self._shifted = like.new_empty(0)
        if has_blocks:
            self._blocks = stencil.coefficients[(0,) * grid.dim].view(-1, n, n)
        if self._diagonal is not None:
            targets = targets | dict(zip(self._on_diagonal, self._diagonal.unbind(-1), strict=True))
        self._write = evaluator.jacobian_writer(targets)
        self._idle: Tensor | None = None
        if MASK in terms.inputs.setting.inputs:
            self.hold(~terms.inputs.owned(MASK).view(-1, 1).expand(-1, n).to(like.device))
        self.matrix: PETSc.Mat = self._stencil.to_aij() if assembled else self._stencil
        self._shift, self._version, self._state, self._has_changed = math.nan, -1, -1, True

    @property
    def needs_state(self) -> bool:
        return not self._evaluator.is_linear

    def hold(self, idle: Tensor | None) -> None:
        """With no shift, put 1 on the diagonal of these empty rows, (cells, n). Not collective."""
        if idle is not None or self._idle is not None:
            self._version = -1
        self._idle = None if idle is None else idle.view(*self._grid.shape, -1)

    def magnitudes(self) -> PETSc.Mat:
        """Return a new matrix of the entries' absolute values. Collective."""
        return self._stencil._stencil.absolute(self._stencil)

    def write_row_sizes(
        self, sizes: Tensor, residual: Tensor, out: Tensor, *, over_diagonal: bool = False
    ) -> None:
        """See `row_sizes.write_row_sizes`."""
        write_row_sizes(self._grid, self.entries, sizes, residual, out, over_diagonal=over_diagonal)

    def spare_idle_rows(self, residual: Tensor, update: Tensor) -> None:
        """Zero a solve's `update`, (cells, n), where a row and its residual say just that.

        Multigrid leaks into such rows, as under a mask, and no later residual takes that back.
        Not collective.
        """
        if residual.all():
            return
        shape = (*self._grid.shape, -1)
        for row, idle in enumerate((residual == 0).view(shape).unbind(-1)):
            for entry, values in self.entries.items():
                if entry[1] == row and entry != self._on_diagonal[row]:
                    idle &= values == 0
                    if not idle.any():
                        break
            else:
                update.view(shape)[..., row].masked_fill_(idle, 0.0)

    def destroy(self) -> None:
        self.matrix.destroy()
        self._stencil.destroy()

    def write(self, v: Tensor, shift: float, blocks: BlockWriter | None = None) -> bool:
        """Write the entries for what the evaluator has loaded; return False if one isn't finite."""
        windows, diagonal = self._evaluator.windows, self._diagonal
        # Methods may scale or shift the matrix that they were given, as ARKIMEX does at its start.
        is_intact = (windows.version, self.matrix.stateGet()) == (self._version, self._state)
        is_same = is_intact and shift == self._shift and diagonal is not None
        self._has_changed, self._version = not is_same or blocks is not None, -1
        if diagonal is None or not is_intact:
            windows[SHIFT].fill_(shift)
            self._write(v, is_intact)
        if diagonal is not None and not is_same:
            diagonal = torch.addcmul(diagonal, windows[WEIGHTS], windows[INERTIA], value=shift)
            if blocks is None:
                for entry, values in zip(self._on_diagonal, diagonal.unbind(-1), strict=True):
                    self.entries[entry].copy_(values)
            else:
                cells = self._grid.shape if diagonal.numel() > v.shape[1] else diagonal.shape[:-1]
                self._shifted = diagonal.expand(*cells, -1).reshape(-1, v.shape[1])
        is_finite = blocks is None or blocks(v, self._shifted, self._blocks)
        if self._idle is not None and not shift:  # Any row will do where the rate is always 0.
            for entry, idle in zip(self._on_diagonal, self._idle.unbind(-1), strict=True):
                own = self.entries[entry]
                own.masked_fill_(((~idle).sum_to_size(own.shape) == 0) & (own == 0), 1.0)
        self._shift, self._version = shift, windows.version
        return is_finite

    def add_to_blocks(self, blocks: Tensor) -> None:
        """Add (cells, n, n) to the cells' own entries, where the pattern has them."""
        for (offset, row, column), entry in self.entries.items():
            if not any(offset) and entry.numel() == len(blocks):
                entry += blocks[:, row, column].view(entry.shape)
        self._has_changed, self._shift = True, math.nan

    def spoil(self) -> None:
        """Fill the diagonal with NaN, so that the solve fails on all ranks."""
        for entry in self._on_diagonal:
            self.entries[entry].fill_(math.nan)
        self._has_changed, self._version = True, -1

    def finish(self) -> None:
        """Tell PETSc of the new entries. An unchanged matrix keeps its preconditioner."""
        if self.needs_state or lowest_rank(self._grid.comm, self._has_changed) is not None:
            self._stencil.assemble()
            if self.matrix is not self._stencil:
                self._stencil.to_aij(out=self.matrix)
        self._state = self.matrix.stateGet()

    def become(self, multiple: float) -> None:
        """Make the matrix a multiple of the identity."""
        self._stencil.zeroEntries()
        self._stencil.shift(multiple)
        self._has_changed, self._version = True, -1
        self.finish()
