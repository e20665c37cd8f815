"""Cholesky factors and their solve."""

import triton.language as tl
from torch import Tensor

from petsctorch.kernels._torch import cholesky as plain
from petsctorch.kernels._triton.factors import factor_stack
from petsctorch.kernels._triton.launch import Kernel, or_else
from petsctorch.kernels._triton.stacks import launch_on_blocks, launch_on_columns, offset, reading
from petsctorch.kernels._triton.vectors import indices, program, substitute


@or_else(plain.cholesky)
def cholesky(a: Tensor, out: Tensor, info: Tensor) -> None:
    launch_on_blocks(factor_stack, (a, out, info, info), (2, 2, 0, 0), JOB="cholesky")


@or_else(plain.cholesky_solve)
def cholesky_solve(lower: Tensor, b: Tensor, out: Tensor) -> None:
    launch_on_columns(solve_cholesky, [lower], b, out, DOWN=reading(lower), UP=reading(lower.mT))


@Kernel
def solve_cholesky(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    lengths: tl.tuple,
    a_steps: tl.tuple,
    b_steps: tl.tuple,
    out_steps: tl.tuple,
    N: tl.constexpr,
    W: tl.constexpr,
    B: tl.constexpr,
    DOWN: tl.constexpr,
    UP: tl.constexpr,
) -> None:
    i, item = indices(W)[:, None], program() * B + indices(B)[None, :]
    live = (i < N) & (item < count)
    a += offset(item, lengths, a_steps)
    x = tl.load(b + offset(item, lengths, b_steps) + i * b_steps[0], live, other=0)
    x = substitute(a, x, i, live, a_steps[0], a_steps[1], None, N, False, False, DOWN)
    x = substitute(a, x, i, live, a_steps[1], a_steps[0], None, N, True, False, UP)
    tl.debug_barrier()
    tl.store(out + offset(item, lengths, out_steps) + i * out_steps[0], x, live)
