"""Copy diagonal blocks out of compressed sparse rows: each entry's thread searches its row."""

import triton.language as tl
from torch import Tensor

from petsctorch.codegen.triton.launch import Kernel, or_else, programs_for
from petsctorch.kernels.block_diagonal._torch import sparse_blocks as plain
from petsctorch.kernels.small.triton_vectors import indices, program

_ENTRIES = 256


@or_else(plain.read)
def read(starts: Tensor, columns: Tensor, values: Tensor, rows: Tensor | int, out: Tensor) -> None:
    listed, first = (None, rows) if isinstance(rows, int) else (rows.to(out.device), 0)
    read_blocks(
        programs_for(out.numel(), _ENTRIES),
        *(out, starts, columns, values, listed, first, out.numel()),
        N=out.shape[1],
        INNER=values.shape[1],
        B=_ENTRIES,
    )


@Kernel
def read_blocks(
    out: tl.tensor,
    starts: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    listed: tl.tensor,
    first: tl.tensor,
    entries: tl.tensor,
    N: tl.constexpr,
    INNER: tl.constexpr,
    B: tl.constexpr,
) -> None:
    entry = program() * B + indices(B)
    block, live = entry // (N * N), entry < entries
    corner = first + block * N if listed is None else tl.load(listed + block, live, other=0)
    i, j = corner + entry // N % N, corner + entry % N
    low = tl.load(starts + i // INNER, live, other=0).to(tl.int64)
    stop = tl.load(starts + i // INNER + 1, live, other=0).to(tl.int64)
    high, span = stop, tl.max(stop - low)
    while span > 0:
        middle, searching = (low + high) // 2, low < high
        before = searching & (tl.load(columns + middle, searching, other=0) < j // INNER)
        low, high = tl.where(before, middle + 1, low), tl.where(before, high, middle)
        span //= 2
    found = tl.load(columns + low, low < stop, other=-1) == j // INNER
    value = tl.load(values + (low * INNER + j % INNER) * INNER + i % INNER, found, other=0)
    tl.store(out + entry, value, live)
