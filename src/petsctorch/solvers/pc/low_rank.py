"""The preconditioner that keeps a diagonal plus a low-rank part of each large diagonal block."""

import math
from typing import Any

import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.kernels.block_layout import Group
from petsctorch.kernels.errors import SingularBlockError
from petsctorch.kernels.low_rank import (
    FAULT,
    LowRankBlockDiagonal,
    PackedLowRank,
    approximated,
    solving_factors,
)
from petsctorch.solvers.mat.operator_matrix import operator_of
from petsctorch.solvers.pc.base import Breakdown, Preconditioner
from petsctorch.solvers.pc.diagonal_blocks import BLOCK_OPTIONS, DiagonalBlocks, describe_blocks
from petsctorch.solvers.pc.options import Option, positive_integer

_DEFAULT_TOLERANCE = 1e-2


def _tolerance(value: Any) -> float:
    try:
        if 0 <= float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise ValueError("a finite number that is not negative")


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
        rank, tolerance = self._settings["rank"], self._settings["tolerance"]
        if tolerance is None:
            rounding = 1e3 * torch.finfo(blocks.like.dtype).eps
            tolerance = _DEFAULT_TOLERANCE if rank is None else rounding
        try:
            failed = self._factors.fill(approximated(blocks.groups, blocks.read, rank, tolerance))
        except SingularBlockError as error:
            raise blocks.breakdown(error.indices, "singular or not finite") from None
        if failed:
            raise blocks.breakdown(failed, "singular at this rank, or singular in itself")

    def _take(self, operator: LowRankBlockDiagonal, rank: int) -> None:
        precision = self._settings["precision"]
        try:
            self._factors, self._shared = solving_factors(operator, precision, self._like)
        except SingularBlockError as error:
            if not error.indices:
                raise Breakdown(f"the last update of the operator on rank {rank} failed") from None
            raise Breakdown(f"block {error.indices[0]} of rank {rank} is {FAULT}") from None

    def _solve(self, x: torch.Tensor, out: torch.Tensor, *, transpose: bool) -> None:
        self._factors.apply(x, out, True, transpose)

    def _solve_many(self, x: torch.Tensor, out: torch.Tensor, *, transpose: bool) -> None:
        self._factors.apply(x.T, out.T, True, transpose)

    def _describe(self, comm: MPI.Intracomm) -> list[str]:
        sizes, storage = self._factors.blocks_by_size(), self._factors.blocks_by_storage()
        lines = describe_blocks(comm, [Group(*item) for item in sizes.items()], storage)
        if ranks := comm.allreduce(self._factors.blocks_by_rank()):
            mean = sum(rank * count for rank, count in ranks.items()) / ranks.total()
            source = "supplied" if self._supplied else "compressed from the matrix"
            lines.append(
                f"low-rank parts {source}: ranks {min(ranks)} to {max(ranks)}, mean {mean:.1f}"
            )
        return lines
