"""Block ILU(0) and symmetric block Gauss-Seidel, on each rank's own rows and columns."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.bridge.mat import other_columns, owned_columns, stored_block_size, with_sparse_rows
from petsctorch.grid.layout import Layout
from petsctorch.kernels.block_layout import Group
from petsctorch.kernels.errors import SingularBlockError
from petsctorch.kernels.ilu import Beyond, BlockFactors, Method
from petsctorch.solvers.mat.stencil.pieces import Pieces
from petsctorch.solvers.mat.stencil.product import Stencil, stencil_of
from petsctorch.solvers.pc.base import Breakdown, Preconditioner
from petsctorch.solvers.pc.diagonal_blocks import describe_blocks
from petsctorch.solvers.pc.options import Option, one_of, positive_integer
from petsctorch.solvers.pc.overlap import Overlap

_LARGEST_BLOCK = 512
_METHODS = {"ilu": "block ILU(0)", "gauss_seidel": "symmetric block Gauss-Seidel"}
_COUPLINGS = ("multiples of the identity", "diagonals", "full blocks")


def _share(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 <= float(value) <= 1:
            return float(value)
    raise ValueError("a number from 0 to 1")


def _beyond(layout: Layout) -> list[tuple[Beyond, Beyond]]:
    """Return what lies past the two ends of this rank's points along x, y and z."""
    ends, other = [], Beyond.OTHER_RANK
    for size, periodic, (start, stop) in zip(
        layout.sizes, layout.periodic, layout.ranges, strict=True
    ):
        wrapped = Beyond.OWN_OTHER_END if stop - start == size else other
        edge = wrapped if periodic else Beyond.NOTHING
        ends.append((other if start else edge, other if stop < size else edge))
    return ends


def factor_stencil(
    factors: BlockFactors,
    layout: Layout,
    pieces: Pieces,
    coefficients: Mapping[tuple[int, ...], torch.Tensor],
) -> None:
    """Factor this rank's part of a stencil, whose `pieces` are those of its dense coefficients."""
    factors.update_from_stencil(pieces.terms, pieces.shapes[0], coefficients, _beyond(layout))


class BlockILU(Preconditioner):
    """Sweep through the block triangles of the matrix, as PETSc's ILU(0) does on BAIJ.

    Select it with `-pc_type python -pc_python_type petsctorch.BlockILU`. Couplings between ranks
    are left out, as under bjacobi, unless there is an overlap. Settings: method, modified,
    ordering, overlap, block_size and precision.
    """

    _options = (
        Option("method", "ilu", one_of(*_METHODS), "ilu, or symmetric gauss_seidel"),
        Option(
            "ordering",
            "natural",
            one_of("natural", "colours"),
            "natural, or colours: a few large batches for a GPU, and more iterations",
        ),
        Option(
            "modified", 0.0, _share, "the share of dropped entries that ilu adds to the diagonal"
        ),
        Option(
            "overlap", None, positive_integer, "layers of neighbours' points, for a stencil matrix"
        ),
        Option("block_size", None, positive_integer, "rows of a block; by default the Mat's"),
    )

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._factors: BlockFactors | None = None
        self._overlap: Overlap | None = None

    @property
    def nbytes(self) -> int:
        widened = self._overlap.values.nbytes if self._overlap else 0
        return widened + self._factors.nbytes if self._factors else 0

    def _factor(self, pc: PETSc.PC, mat: PETSc.Mat, *, same_pattern: bool) -> None:
        stencil = stencil_of(mat)
        size = self._settings["block_size"] or mat.getBlockSize()
        if not same_pattern:
            self._overlap = self._new_overlap(pc, stencil, size)
        if stencil is not None and size == stencil.dof:
            self._require_fit(mat, size, 1)
            stencil = self._overlap.widened(stencil) if self._overlap else stencil.dense()
            update = functools.partial(self._factor_stencil, stencil)
        else:
            sparse = mat.getDiagonalBlock() if stencil else with_sparse_rows(mat, self._name)
            self._require_fit(mat, size, stored_block_size(sparse))
            update = functools.partial(self._factor_rows, sparse)
        if self._factors is None or not (same_pattern and self._factors.size == size):
            self._factors = BlockFactors(size, self._like, self._method)
        try:
            update(self._factors)
        except SingularBlockError as error:
            first = mat.getOwnershipRange()[0] + error.indices[0] * size
            if self._overlap:
                first = self._overlap.block_row(error.indices[0]) * size
            stage = ", after elimination," if self._settings["method"] == "ilu" else ""
            raise Breakdown(
                f"block {first // size} (rows {first} to {first + size - 1}) on rank "
                f"{mat.comm.rank}{stage} is singular, or its rows are not finite"
            ) from None

    def _new_overlap(self, pc: PETSc.PC, stencil: Stencil | None, size: int) -> Overlap | None:
        width = self._settings["overlap"]
        if width is None:
            return None
        if stencil is None or size != stencil.dof or not self._like.is_cpu:
            raise ValueError(
                f"{self._name} takes an overlap of {width} only on the CPU, for a stencil matrix "
                "at its own block size; otherwise put it inside -pc_type asm"
            )
        return Overlap(stencil, pc, width) if pc.comm.size > 1 else None

    @property
    def _method(self) -> Method:
        eliminates = self._settings["method"] == "ilu"
        return Method(
            eliminates,
            modified=self._settings["modified"] if eliminates else 0,
            colours=self._settings["ordering"] == "colours",
            precision=self._settings["precision"],
        )

    def _factor_rows(self, mat: PETSc.Mat, factors: BlockFactors) -> None:
        device = self._like.device
        own, outside = owned_columns(mat, device), []
        if self._method.modified and (others := other_columns(mat, device)):
            rows, global_columns = others
            arrays = rows.starts, global_columns[rows.columns], rows.values
            outside = [array.to(device) for array in arrays]
        starts, columns, values = (a.to(device) for a in (own.starts, own.columns, own.values))
        factors.update_from_rows(starts, columns, values, outside)

    def _factor_stencil(self, stencil: Stencil, factors: BlockFactors) -> None:
        factor_stencil(factors, stencil.layout, stencil.pieces, stencil.coefficients)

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
        assert self._factors is not None
        if self._overlap is None:
            self._factors.solve(x, out, transpose)
            return
        self._overlap.fill(x, fetch=not transpose)
        self._factors.solve(widened := self._overlap.values.view(-1), widened, transpose)
        self._overlap.take(out, give_back=transpose)

    def _describe(self, comm: MPI.Intracomm) -> list[str]:
        factors = self._factors
        assert factors is not None
        storage = factors.rows_by_storage()
        kind, steps = (comm.allreduce(n, MPI.MAX) for n in (factors.kind, factors.steps))
        order = "in natural order"
        if self._settings["ordering"] == "colours":
            order = f"in {steps} colours"
        elif steps:
            order += f", by {steps} levels"
        lines = [f"{_METHODS[self._settings['method']]} on each rank, {order}"]
        lines += describe_blocks(comm, [Group(factors.size, storage.total())], storage)
        if modified := self._method.modified:
            lines.append(f"modified: {modified:g} of the dropped entries go to the diagonal")
        if self._overlap:
            lines.append(f"overlap: up to {self._settings['overlap']} layers of points")
        if factors.size > 1:
            lines.append(f"couplings stored as {_COUPLINGS[kind]}")
        return lines
