"""The LowRank preconditioner beside pbjacobi, on large blocks that are nearly of low rank."""

import time
from functools import partial
from typing import Any

import numpy as np
import torch

from petsctorch.bench._block_systems import as_petsc, new_pc, solved, with_diffusion
from petsctorch.bench._refusal import require_real_petsc
from petsctorch.bench._table import Table
from petsctorch.bench._timing import time_in_turn
from petsctorch.kernels.low_rank import LowRankBlockDiagonal
from petsctorch.solvers.mat.operator_matrix import as_mat
from petsctorch.solvers.pc.block_jacobi import BlockJacobi
from petsctorch.solvers.pc.low_rank import LowRank


def run(quick: bool) -> list[Table]:
    require_real_petsc("this benchmark")
    torch.set_num_threads(1)
    side, size, rank = (4, 20, 2) if quick else (16, 64, 4)
    random = np.random.default_rng(0)
    u = random.standard_normal((side**3, size, rank))
    diagonal = random.uniform(1, 10, (side**3, size))
    mat = as_petsc(
        with_diffusion(u @ u.swapaxes(1, 2) + diagonal[..., None] * np.eye(size), side), "aij"
    )

    def from_factors() -> Any:
        factor, ones = torch.from_numpy(u), torch.ones(side**3, rank, dtype=torch.float64)
        operator = LowRankBlockDiagonal(
            factor, ones, factor, diagonal=torch.from_numpy(diagonal + 6)
        )
        pc = new_pc(as_mat(operator, comm=mat.comm), LowRank())
        pc.setOperators(mat, pc.getOperators()[1])
        return pc, operator.nbytes

    def from_matrix(make: Any, **settings: Any) -> Any:
        context = make(**settings)
        return new_pc(mat, context), context.nbytes

    rivals: dict[str, Any] = {
        "pbjacobi": lambda: (new_pc(mat, "pbjacobi"), 8 * side**3 * size**2),
        "BlockJacobi": partial(from_matrix, BlockJacobi),
        f"LowRank, rank {rank}": partial(from_matrix, LowRank, rank=rank),
        "LowRank, tolerance 0.01": partial(from_matrix, LowRank),
        "LowRank, supplied factors": from_factors,
    }
    x, y = mat.createVecRight(), mat.createVecLeft()
    x.setRandom()
    from_factors()[0].apply(x, y)  # Compiles.
    rows: list[dict[str, Any]] = []
    applies = {}
    for name, build in rivals.items():
        start = time.perf_counter()
        pc, nbytes = build()
        row = {"preconditioner": name, "set-up_s": time.perf_counter() - start}
        rows.append(row | {"MiB": nbytes / 2**20, "iterations": solved(mat, pc)})
        applies[name] = partial(pc.apply, x, y)
    for row, seconds in zip(rows, time_in_turn(applies).values(), strict=True):
        row["apply_ms"] = 1e3 * seconds
    method = f"{side}³ cells with blocks of {size}, each a diagonal plus rank {rank}. One thread."
    return [Table("Large blocks of low rank", method, rows)]
