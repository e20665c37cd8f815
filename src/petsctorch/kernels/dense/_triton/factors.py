"""The kernel that inverts or factors a stack of blocks with any strides."""

import triton.language as tl

from petsctorch.codegen.triton.launch import Kernel
from petsctorch.kernels.dense._triton.stacks import offset
from petsctorch.kernels.small.triton_matrices import (
    axes,
    factor_cholesky,
    factor_lu,
    inverse_from,
    invert,
)
from petsctorch.kernels.small.triton_vectors import program


@Kernel
def factor_stack(
    a: tl.tensor,
    out: tl.tensor,
    pivots: tl.tensor,
    info: tl.tensor,
    count: tl.tensor,
    lengths: tl.tuple,
    a_steps: tl.tuple,
    out_steps: tl.tuple,
    pivot_steps: tl.tuple,
    info_steps: tl.tuple,
    N: tl.constexpr,
    W: tl.constexpr,
    B: tl.constexpr,
    JOB: tl.constexpr,
) -> None:
    """Do the JOB "inverse", "any units", "cholesky" or "lu". Only the last uses `pivots`."""
    i, j, item = axes(W, B)
    item += program() * B
    live = (i < N) & (j < N) & (item < count)
    if JOB == "cholesky":
        place = tl.maximum(i, j) * a_steps[0] + tl.minimum(i, j) * a_steps[1]
    else:
        place = i * a_steps[0] + j * a_steps[1]
    block = tl.load(a + offset(item, lengths, a_steps) + place, live, other=0)
    if JOB == "cholesky":
        block, status = factor_cholesky(block, i, j, N)
    elif JOB == "any units":
        block, status, _, _ = invert(block, i, j, N)
    else:
        block, origins, swaps, status = factor_lu(block, None, i, j, N)
    if JOB == "inverse":
        block, status = inverse_from(block, origins, status, i, j, N)
    if JOB == "lu":
        pivots += offset(item, lengths, pivot_steps)
        tl.store(pivots + i * pivot_steps[0], swaps + 1, (i < N) & (item < count))
    tl.debug_barrier()
    out += offset(item, lengths, out_steps)
    tl.store(out + i * out_steps[0] + j * out_steps[1], block, live)
    tl.store(info + offset(item, lengths, info_steps), status, item < count)
