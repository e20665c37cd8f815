"""Block-tridiagonal lines beside a Thomas sweep of batched torch calls."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from petsctorch.bench._table import Table
from petsctorch.bench._timing import copy_rate, time_in_turn
from petsctorch.kernels import BlockTridiagonal


def _torch_factor(lower: Tensor, diagonal: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """Take (length, lines, n, n), in which each step's batch is contiguous; return W and W U."""
    inverses, carried = torch.empty_like(diagonal), torch.empty_like(diagonal)
    for k in range(len(diagonal)):
        block = torch.baddbmm(diagonal[k], lower[k], carried[k - 1], alpha=-1) if k else diagonal[k]
        inverses[k] = torch.linalg.inv(block)
        torch.bmm(inverses[k], upper[k], out=carried[k])
    return inverses, carried


def _torch_solve(lower: Tensor, inverses: Tensor, carried: Tensor, b: Tensor, x: Tensor) -> None:
    for k in range(len(b)):
        right = torch.baddbmm(b[k], lower[k], x[k - 1], alpha=-1) if k else b[k]
        torch.bmm(inverses[k], right, out=x[k])
    for k in range(len(b) - 2, -1, -1):
        x[k].baddbmm_(carried[k], x[k + 1], alpha=-1)


def run(quick: bool) -> list[Table]:
    length, lines, n = (8, 64, 5) if quick else (128, 16384, 5)
    torch.manual_seed(0)
    lower, diagonal, upper = torch.rand(3, length, lines, n, n, dtype=torch.float64)
    diagonal.diagonal(dim1=-2, dim2=-1).add_(3 * n)
    b = torch.rand(length, lines, n, 1, dtype=torch.float64)
    x, expected = torch.empty_like(b), torch.empty_like(b)
    operator = BlockTridiagonal(lower, diagonal, upper, axis=0, keep_blocks=False)
    factors = _torch_factor(lower, diagonal, upper)
    rows: list[dict[str, Any]] = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        solve = time_in_turn(
            {
                "ours": partial(operator.solve, b, out=x),
                "torch": partial(_torch_solve, lower, *factors, b, expected),
            },
            rounds=5,
        )
        torch.testing.assert_close(x, expected)
        factor = time_in_turn(
            {
                "ours": partial(operator.update, lower, diagonal, upper),
                "torch": partial(_torch_factor, lower, diagonal, upper),
            },
            rounds=1,
        )
        rate = copy_rate(1 << (20 if quick else 27))
        for name, seconds, moved in (
            ("solve", solve, operator.nbytes + 2 * b.nbytes),
            ("factor", factor, 2 * operator.nbytes),
        ):
            rows.append(
                {
                    "operation": name,
                    "threads": threads,
                    "ours_ms": 1e3 * seconds["ours"],
                    "torch_ms": 1e3 * seconds["torch"],
                    "speed-up": seconds["torch"] / seconds["ours"],
                    "share of copy rate": moved / seconds["ours"] / rate,
                }
            )
    method = (
        f"{lines} lines of {length} full {n}×{n} blocks, float64. torch gets its best layout, "
        "and factors stored beforehand."
    )
    return [Table("Block-tridiagonal lines", method, rows)]
