"""Cholesky factors and their solve."""

from torch import Tensor

from petsctorch.codegen.triton.launch import or_else
from petsctorch.kernels.dense._torch import cholesky as plain
from petsctorch.kernels.dense._triton.factors import factor_stack
from petsctorch.kernels.dense._triton.stacks import launch_on_blocks, launch_on_columns, reading
from petsctorch.kernels.dense._triton.triangular import solve_triangles


@or_else(plain.cholesky)
def cholesky(a: Tensor, out: Tensor, info: Tensor) -> None:
    launch_on_blocks(factor_stack, (a, out, info, info), (2, 2, 0, 0), JOB="cholesky")


@or_else(plain.cholesky_solve)
def cholesky_solve(lower: Tensor, b: Tensor, out: Tensor) -> None:
    ways = {"READING": reading(lower), "THEN": reading(lower.mT)}
    launch_on_columns(solve_triangles, [lower], b, out, UPPER=False, UNIT=False, **ways)
