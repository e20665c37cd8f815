"""The block Jacobi preconditioner, for many small blocks."""

from typing import Any

import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.kernels.block_diagonal import FACTORS, PackedBlocks, fault_of
from petsctorch.kernels.block_layout import Group, same_groups
from petsctorch.solvers.pc.base import Preconditioner
from petsctorch.solvers.pc.diagonal_blocks import (
    BLOCK_OPTIONS,
    DiagonalBlocks,
    describe_blocks,
)
from petsctorch.solvers.pc.options import Option, one_of

_APPLIED_AS = {"inverse": "inverses", "lu": "LU factors", "cholesky": "Cholesky factors"}


class BlockJacobi(Preconditioner):
    """Solve with the diagonal blocks of the matrix, as PETSc's pbjacobi and vpbjacobi do.

    Select it with `-pc_type python -pc_python_type petsctorch.BlockJacobi`. It holds only the
    blocks' inverses or factors. Settings: block_size, max_block_size, factor and precision.
    """

    _options = (
        *BLOCK_OPTIONS,
        Option(
            "factor",
            "inverse",
            one_of(*FACTORS),
            "what is kept of a block: inverse, lu or cholesky",
        ),
    )

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._groups: list[Group] = []
        self._factors = PackedBlocks([], None, "full", torch.empty(0))

    @property
    def nbytes(self) -> int:
        return self._factors.nbytes + sum(group.nbytes for group in self._groups)

    def _factor(self, pc: PETSc.PC, mat: PETSc.Mat, *, same_pattern: bool) -> None:
        factor, precision = self._settings["factor"], self._settings["precision"]
        known = self._groups if same_pattern else None
        blocks = DiagonalBlocks(mat, self._name, self._settings, known, self._like)
        # Block sizes can be set on a Mat without a change to its pattern.
        if not (same_pattern and same_groups(blocks.groups, self._groups)):
            self._groups = blocks.groups
            self._factors = PackedBlocks(blocks.groups, factor, precision, blocks.like)
        if failed := self._factors.fill(blocks.read):
            raise blocks.breakdown(failed, fault_of(factor))

    def _solve(self, x: torch.Tensor, out: torch.Tensor, *, transpose: bool) -> None:
        self._factors.apply(x, out, transpose)

    def _solve_many(self, x: torch.Tensor, out: torch.Tensor, *, transpose: bool) -> None:
        self._factors.apply(x.T, out.T, transpose)

    def _describe(self, comm: MPI.Intracomm) -> list[str]:
        lines = describe_blocks(comm, self._groups, self._factors.blocks_by_storage())
        return [*lines, f"applied as {_APPLIED_AS[self._settings['factor']]}"]
