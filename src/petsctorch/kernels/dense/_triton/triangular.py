"""Triangular solves, with a thread for each row of each right-hand side."""

import triton.language as tl
from torch import Tensor

from petsctorch.codegen.triton.launch import Kernel, or_else
from petsctorch.kernels.dense._torch import triangular as plain
from petsctorch.kernels.dense._triton.stacks import launch_on_columns, offset, reading
from petsctorch.kernels.small.triton_vectors import indices, program, substitute


@or_else(plain.solve_triangular)
def solve_triangular(a: Tensor, b: Tensor, out: Tensor, upper: bool, unit: bool) -> None:
    ways = {"READING": reading(a), "THEN": None}
    launch_on_columns(solve_triangles, [a], b, out, UPPER=upper, UNIT=unit, **ways)


@Kernel
def solve_triangles(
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
    UPPER: tl.constexpr,
    UNIT: tl.constexpr,
    READING: tl.constexpr,
    THEN: tl.constexpr,
) -> None:
    """Unless THEN is None, go on to solve with the transpose, which is read that way."""
    i, item = indices(W)[:, None], program() * B + indices(B)[None, :]
    live = (i < N) & (item < count)
    x = tl.load(b + offset(item, lengths, b_steps) + i * b_steps[0], live, other=0)
    a += offset(item, lengths, a_steps)
    x = substitute(a, x, i, live, a_steps[0], a_steps[1], None, N, UPPER, UNIT, READING)
    if THEN is not None:
        x = substitute(a, x, i, live, a_steps[1], a_steps[0], None, N, not UPPER, UNIT, THEN)
    tl.debug_barrier()
    tl.store(out + offset(item, lengths, out_steps) + i * out_steps[0], x, live)
