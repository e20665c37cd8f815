"""The preconditioner that keeps a diagonal plus a low-rank part of each large diagonal block."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.kernels.block_diagonal._layout import Group
from petsctorch.kernels.block_diagonal._torch.tiles import singular_among
from petsctorch.kernels.low_rank._compression import diagonal_plus_low_rank
from petsctorch.kernels.low_rank._operator import LowRankBlockDiagonal
from petsctorch.kernels.low_rank._packed import FAULT, PackedLowRank, Piece, woodbury_core
from petsctorch.kernels.pivots import limits_for
from petsctorch.solvers.mat.operator_matrix import operator_of
from petsctorch.solvers.pc.base import Breakdown, Preconditioner
from petsctorch.solvers.pc.diagonal_blocks import BLOCK_OPTIONS, DiagonalBlocks, describe_blocks
from petsctorch.solvers.pc.options import Option, positive_integer

_DEFAULT_TOLERANCE = 1e-2
_COMPRESSED_AT_ONCE = 1 << 19  # entries


def _tolerance(value: Any) -> float:
    try:
        if 0 <= float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise ValueError("a finite number that is not negative")


def _singular_but_for_compression(
    piece: Piece, dense: torch.Tensor, numbers: torch.Tensor
) -> list[int]:
    """Return the singular blocks that stay nearly so. The SVD's error exceeds a rounding."""
    doubtful = woodbury_core(piece)[1] > limits_for(dense.dtype).cancellation
    if not doubtful.any():
        return []
    blocks = dense[torch.searchsorted(numbers, piece.numbers)]
    return piece.numbers[singular_among(blocks, doubtful, "product").cpu()].tolist()


class LowRank(Preconditioner):
    """Approximate each diagonal block by D + U S Vᵀ, and solve by the Woodbury identity.

    Select it with `-pc_type python -pc_python_type petsctorch.LowRank`. If the preconditioning
    matrix is `as_mat` of a LowRankBlockDiagonal, it uses those factors as they are.
    Settings: rank, tolerance, block_size, max_block_size and precision.
    """

    _options = (
        *BLOCK_OPTIONS,
        Option("rank", None, positive_integer, "the highest rank of a block's low-rank part"),
        Option(
            "tolerance",
            None,
            _tolerance,
            f"drop what is this small beside the diagonal; {_DEFAULT_TOLERANCE} without a rank",
        ),
    )

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._factors = PackedLowRank("full", torch.empty(0))
        self._supplied = self._shared = False

    @property
    def nbytes(self) -> int:
        return 0 if self._shared else self._factors.nbytes

    def _factor(self, pc: PETSc.PC, mat: PETSc.Mat, *, same_pattern: bool) -> None:
        operator = operator_of(mat)
        self._supplied = isinstance(operator, LowRankBlockDiagonal)
        if isinstance(operator, LowRankBlockDiagonal):
            self._take(operator, mat.comm.rank)
            return
        blocks = DiagonalBlocks(mat, self._name, self._settings, None, self._like)
        if not same_pattern:
            self._factors = PackedLowRank(self._settings["precision"], blocks.like)
            self._shared = False
        if failed := self._factors.fill(self._compressed(blocks)):
            raise blocks.breakdown(failed, "singular at this rank, or singular in itself")

    def _take(self, operator: LowRankBlockDiagonal, rank: int) -> None:
        if not operator._has_diagonal:
            raise ValueError("LowRank needs a LowRankBlockDiagonal that has a diagonal")
        if not operator._factored:
            raise Breakdown(f"the last update of the operator on rank {rank} failed")
        self._shared = (
            self._settings["precision"] == "full" and operator.device == self._like.device
        )
        if self._shared:
            self._factors = operator._packed
            return
        self._factors = PackedLowRank(self._settings["precision"], self._like)
        pieces = (pool.unpacked().to(self._device) for pool in operator._packed.pools.values())
        if failed := self._factors.fill(pieces):
            raise Breakdown(f"block {failed[0]} of rank {rank} is {FAULT}")

    def _compressed(self, blocks: DiagonalBlocks) -> Iterator[Piece]:
        rank, tolerance = self._settings["rank"], self._settings["tolerance"]
        if tolerance is None:
            rounding = 1e3 * torch.finfo(blocks.like.dtype).eps
            tolerance = _DEFAULT_TOLERANCE if rank is None else rounding
        for group in blocks.groups:
            chunk, starts = max(1, _COMPRESSED_AT_ONCE // group.size**2), group.first_rows()
            for first in range(0, group.blocks, chunk):
                last = min(first + chunk, group.blocks)
                dense = blocks.read(group, first, last)
                numbers = group.numbers_of(torch.arange(first, last))
                row_peaks = dense.abs().amax(2)
                usable = (row_peaks.isfinite() & (row_peaks > 0)).all(1).cpu()
                if not usable.all():
                    raise blocks.breakdown(numbers[~usable].tolist(), "singular or not finite")
                u, s, v, ranks, diagonal = diagonal_plus_low_rank(dense, rank, tolerance)
                whole = Piece(numbers, starts[first:last], u, s.diag_embed(), v, diagonal)
                for piece in whole.by_rank(ranks):
                    if lost := _singular_but_for_compression(piece, dense, numbers):
                        raise blocks.breakdown(lost, "singular or not finite")
                    yield piece

    def _solve(self, x: torch.Tensor, out: torch.Tensor, *, transpose: bool) -> None:
        self._factors.apply(x, out, True, transpose)

    def _solve_many(self, x: torch.Tensor, out: torch.Tensor, *, transpose: bool) -> None:
        self._factors.apply(x.T, out.T, True, transpose)

    def _describe(self, comm: MPI.Intracomm) -> list[str]:
        sizes, ranks, storage = map(self._factors.blocks_by, ("size", "rank", "storage"))
        lines = describe_blocks(comm, [Group(*item) for item in sizes.items()], storage)
        if ranks := comm.allreduce(ranks):
            mean = sum(rank * count for rank, count in ranks.items()) / ranks.total()
            source = "supplied" if self._supplied else "compressed from the matrix"
            lines.append(
                f"low-rank parts {source}: ranks {min(ranks)} to {max(ranks)}, mean {mean:.1f}"
            )
        return lines
