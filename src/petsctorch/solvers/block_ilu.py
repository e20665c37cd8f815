"""Block ILU(0) and symmetric block Gauss-Seidel, on each rank's own rows and columns."""

from collections import Counter
from typing import Any

import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.bridge.mat import owned_columns, with_sparse_rows
from petsctorch.kernels._block_layout import Group
from petsctorch.kernels._errors import SingularBlockError
from petsctorch.kernels._sparse_factors import SparseFactors
from petsctorch.solvers.base import Breakdown, Preconditioner
from petsctorch.solvers.diagonal_blocks import describe_blocks, like_vectors
from petsctorch.solvers.options import Option, one_of, positive_integer
from petsctorch.solvers.stencil import stencil_of

_LARGEST_BLOCK = 512
_METHODS = {"ilu": "block ILU(0)", "gauss_seidel": "symmetric block Gauss-Seidel"}
_COUPLINGS = ("multiples of the identity", "diagonals", "full blocks")


class BlockILU(Preconditioner):
    """Sweep through the block triangles of the matrix, as PETSc's ILU(0) does on BAIJ.

    Select it with `-pc_type python -pc_python_type petsctorch.BlockILU`. Couplings between ranks
    are left out, as under bjacobi. Settings: method, ordering, block_size and precision.
    """

    _options = (
        Option("method", "ilu", one_of(*_METHODS), "ilu, or symmetric gauss_seidel"),
        Option(
            "ordering",
            "natural",
            one_of("natural", "colours"),
            "natural, or colours: a few large batches for a GPU, and more iterations",
        ),
        Option("block_size", None, positive_integer, "rows of a block; by default the Mat's"),
    )

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._factors: SparseFactors

    @property
    def nbytes(self) -> int:
        return self._factors.nbytes if hasattr(self, "_factors") else 0

    def _factor(self, pc: PETSc.PC, mat: PETSc.Mat, *, same_pattern: bool) -> None:
        like, stencil = like_vectors(mat), stencil_of(mat)
        size = self._settings["block_size"] or mat.getBlockSize()
        rows = None
        if stencil is None:
            rows = owned_columns(with_sparse_rows(mat, self._name))
        elif size != stencil.dof:
            rows = owned_columns(mat.getDiagonalBlock())
        self._require_fit(mat, size, 1 if rows is None else rows.block_size)
        if not (same_pattern and self._factors.size == size):
            self._factors = SparseFactors(
                size,
                like,
                incomplete=self._settings["method"] == "ilu",
                colours=self._settings["ordering"] == "colours",
                precision=self._settings["precision"],
            )
        try:
            if rows is not None:
                arrays = rows.starts, rows.columns, rows.values
                self._factors.update_from_rows(*(array.to(like.device) for array in arrays))
            elif stencil is not None:
                pieces = stencil.pieces
                owned = [term for term in pieces.terms if term.source == 0]
                self._factors.update_from_terms(owned, pieces.shapes[0])
        except SingularBlockError as error:
            first = mat.getOwnershipRange()[0] + error.indices[0] * size
            stage = ", after elimination," if self._settings["method"] == "ilu" else ""
            raise Breakdown(
                f"block {first // size} (rows {first} to {first + size - 1}) on rank "
                f"{mat.comm.rank}{stage} is singular, or its rows are not finite"
            ) from None

    def _require_fit(self, mat: PETSc.Mat, size: int, stored_size: int) -> None:
        rows = mat.getLocalSize()[0]
        if size > _LARGEST_BLOCK:
            fault = f"is over the limit of {_LARGEST_BLOCK}"
        elif size % stored_size:
            fault = f"is no multiple of the BAIJ matrix's own, {stored_size}"
        elif rows % size:
            fault = (
                f"does not divide the {rows} rows of rank {mat.comm.rank}; "
                "give the Mat its block size before its rows are split"
            )
        else:
            return
        raise ValueError(f"{self._name}'s block size {size} {fault}")

    def _solve(self, x: torch.Tensor, out: torch.Tensor, *, transpose: bool) -> None:
        self._factors.solve(x, out, transpose)

    def _describe(self, comm: MPI.Intracomm) -> list[str]:
        factors = self._factors
        storage: Counter[torch.dtype] = factors.rows_by_storage()
        kind, steps = (comm.allreduce(n, MPI.MAX) for n in (factors.kind, factors.steps or 0))
        order = "in natural order"
        if self._settings["ordering"] == "colours":
            order = f"in {steps} colours"
        elif steps:
            order += f", by {steps} levels"
        lines = [f"{_METHODS[self._settings['method']]} on each rank, {order}"]
        lines += describe_blocks(comm, [Group(factors.size, storage.total())], storage)
        if factors.size > 1:
            lines.append(f"couplings stored as {_COUPLINGS[kind]}")
        return lines
