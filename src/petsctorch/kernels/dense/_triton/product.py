"""Products of blocks, with a thread for each entry of the result, so that nothing is padded."""

import triton.language as tl
from torch import Tensor

from petsctorch.codegen.triton.launch import Kernel, or_else, programs_for
from petsctorch.kernels.dense._torch import product as plain
from petsctorch.kernels.dense._triton.stacks import layout, offset
from petsctorch.kernels.small.triton_vectors import indices, program

_ENTRIES = 256


@or_else(plain.bmm)
def bmm(a: Tensor, b: Tensor, out: Tensor) -> None:
    if out.stride(-2) < out.stride(-1):
        a, b, out = b.mT, a.mT, out.mT
    (rows, inner), columns = a.shape[-2:], b.shape[-1]
    described = layout((a, b, out), (2, 2, 2))
    programs = programs_for(out.numel(), _ENTRIES)
    multiply_stacks(programs, a, b, out, *described, M=rows, K=inner, N=columns, B=_ENTRIES)


@Kernel
def multiply_stacks(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    lengths: tl.tuple,
    a_steps: tl.tuple,
    b_steps: tl.tuple,
    out_steps: tl.tuple,
    M: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    B: tl.constexpr,
) -> None:
    entry = program() * B + indices(B)
    item, i, j = entry // (M * N), entry // N % M, entry % N
    live = item < count
    a += offset(item, lengths, a_steps) + i * a_steps[0]
    b += offset(item, lengths, b_steps) + j * b_steps[1]
    total = tl.zeros((B,), out.dtype.element_ty)
    for _ in tl.static_range(K):
        total += tl.load(a, live, other=0) * tl.load(b, live, other=0)
        a += a_steps[1]
        b += b_steps[0]
    out += offset(item, lengths, out_steps)
    tl.store(out + i * out_steps[0] + j * out_steps[1], total, live)
