"""LU with partial pivoting, and its solve."""

import triton.language as tl
from torch import Tensor

from petsctorch.codegen.triton.launch import Kernel, or_else
from petsctorch.kernels.dense._torch import lu as plain
from petsctorch.kernels.dense._triton.factors import factor_stack
from petsctorch.kernels.dense._triton.stacks import (
    launch_on_blocks,
    launch_on_columns,
    offset,
    reading,
)
from petsctorch.kernels.small.triton_vectors import exchanged, indices, pick, program, substitute


@or_else(plain.lu_factor)
def lu_factor(a: Tensor, lu: Tensor, pivots: Tensor, info: Tensor) -> None:
    launch_on_blocks(factor_stack, (a, lu, pivots, info), (2, 2, 1, 0), JOB="lu")


@or_else(plain.lu_solve)
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, out: Tensor, adjoint: bool) -> None:
    """Pivots that are out of range give NaN, since an error would make the host wait."""
    a = lu.mT if adjoint else lu
    launch_on_columns(solve_lu, [a, pivots], b, out, ADJOINT=adjoint, READING=reading(a))


@Kernel
def solve_lu(
    a: tl.tensor,
    pivots: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    lengths: tl.tuple,
    a_steps: tl.tuple,
    pivot_steps: tl.tuple,
    b_steps: tl.tuple,
    out_steps: tl.tuple,
    N: tl.constexpr,
    W: tl.constexpr,
    B: tl.constexpr,
    ADJOINT: tl.constexpr,
    READING: tl.constexpr,
) -> None:
    i, item = indices(W)[:, None], program() * B + indices(B)[None, :]
    live = (i < N) & (item < count)
    x = tl.load(b + offset(item, lengths, b_steps) + i * b_steps[0], live, other=0)
    pivots += offset(item, lengths, pivot_steps)
    swaps = tl.load(pivots + i * pivot_steps[0], live, other=0) - 1
    if not ADJOINT:
        for k in range(N):
            x = exchanged(x, i == k, i == pick(swaps, i == k))
    a += offset(item, lengths, a_steps)
    x = substitute(a, x, i, live, a_steps[0], a_steps[1], None, N, False, not ADJOINT, READING)
    x = substitute(a, x, i, live, a_steps[0], a_steps[1], None, N, True, ADJOINT, READING)
    if ADJOINT:
        for k in range(N - 1, -1, -1):
            x = exchanged(x, i == k, i == pick(swaps, i == k))
    invalid = tl.max((live & ((swaps < i) | (swaps >= N))).to(tl.int32), 0, keep_dims=True)
    x = tl.where(invalid == 0, x, float("nan"))
    tl.debug_barrier()
    tl.store(out + offset(item, lengths, out_steps) + i * out_steps[0], x, live)
