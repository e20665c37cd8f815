"""Device functions on many small matrices, held in registers as (W, W, B), padded with zeros.

`i` is the (W, 1, 1) row numbers and `j` the (1, W, 1) column numbers. Loops are not unrolled,
which keeps compiling short and registers few.
"""

import triton
import triton.language as tl

from petsctorch.codegen.triton.launch import padded
from petsctorch.kernels.pivot_order import MOST_GROWTH, MOST_GUIDE_ERROR, MOST_PASSES
from petsctorch.kernels.small.triton_vectors import exchanged, indices, pick

_MOST_GROWTH, _MOST_GUIDE_ERROR = tl.constexpr(MOST_GROWTH), tl.constexpr(MOST_GUIDE_ERROR)
_MOST_PASSES = tl.constexpr(MOST_PASSES)


def shape_for(size: int, each_thread: int = 8) -> dict[str, int]:
    """Return the constants of a kernel whose threads each hold so many entries of a matrix."""
    width = padded(size)
    blocks = max(1, min(32, 32 * each_thread // width**2))
    warps = max(1, min(8, width**2 // (32 * each_thread)))
    return {"N": size, "W": width, "B": blocks, "num_warps": warps}


@triton.jit
def axes(W: tl.constexpr, B: tl.constexpr) -> tl.tuple:
    return indices(W)[:, None, None], indices(W)[None, :, None], indices(B)[None, None, :]


@triton.jit
def pick_column(a: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, a, 0), 1, keep_dims=True)


@triton.jit
def largest(a: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(a, 1, keep_dims=True), 0, keep_dims=True)


@triton.jit
def total_of(a: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(a, 1, keep_dims=True), 0, keep_dims=True)


@triton.jit
def anywhere(mask: tl.tensor) -> tl.tensor:
    return largest(mask.to(tl.int32)) != 0


@triton.jit
def not_finite(a: tl.tensor) -> tl.tensor:
    """Return which matrices hold a NaN or an infinity. A maximum would pass over NaN."""
    return anywhere((a != a) | (tl.abs(a) == float("inf")))


@triton.jit
def norm(a: tl.tensor) -> tl.tensor:
    return largest(tl.sum(tl.abs(a), 1, keep_dims=True))


@triton.jit
def product(a: tl.tensor, b: tl.tensor, i: tl.tensor, j: tl.tensor, N: tl.constexpr) -> tl.tensor:
    total = tl.zeros_like(a)
    for k in range(N):
        total += pick_column(a, j == k) * pick(b, i == k)
    return total


@triton.jit
def factor_lu(
    a: tl.tensor, weights: tl.tensor, i: tl.tensor, j: tl.tensor, N: tl.constexpr
) -> tl.tuple:
    """Return LU, each row's origin, each step's pivot row, and LAPACK's info; -1 if not finite.

    A pivot is the largest of its column, times `weights` unless those are None.
    """
    swaps = tl.zeros((a.shape[0], 1, a.shape[2]), tl.int32)
    origins = swaps + i.to(tl.int32)
    info = tl.zeros((1, 1, a.shape[2]), tl.int32)
    for k in range(N):
        column = pick_column(a, j == k)
        size = column if weights is None else column * pick_column(weights, j == k)
        size = tl.where((i >= k) & (i < N), tl.where(size == size, tl.abs(size), 0), -1)
        best = size == tl.max(size, 0, keep_dims=True)
        chosen = tl.min(tl.where(best, i.to(tl.int32), N), 0, keep_dims=True)
        a = exchanged(a, i == k, i == chosen)
        if weights is not None:
            weights = exchanged(weights, i == k, i == chosen)
        column = exchanged(column, i == k, i == chosen)
        origins = exchanged(origins, i == k, i == chosen)
        swaps = tl.where(i == k, chosen, swaps)
        pivot = pick(column, i == k)
        info = tl.where((pivot == 0) & (info == 0), k + 1, info)
        multipliers = column / tl.where(pivot == 0, 1, pivot)
        reduced = tl.where(j == k, multipliers, a - multipliers * pick(a, i == k))
        a = tl.where((i > k) & (j >= k), reduced, a)
    return a, origins, swaps, tl.where(not_finite(a), -1, info)


@triton.jit
def inverse_from(
    a: tl.tensor, origins: tl.tensor, info: tl.tensor, i: tl.tensor, j: tl.tensor, N: tl.constexpr
) -> tl.tuple:
    """Return the inverses from `factor_lu`'s results, and its info, or -1 on overflow."""
    x = ((origins == j) & (j < N)).to(a.dtype)
    for k in range(N):
        x = tl.where(i > k, x - pick_column(a, j == k) * pick(x, i == k), x)
    for done in range(N):
        last = N - 1 - done
        column = pick_column(a, j == last)
        solved = pick(x, i == last) / pick(column, i == last)
        x = tl.where(i == last, solved, tl.where(i < last, x - column * solved, x))
    return x, tl.where((info == 0) & not_finite(x), -1, info)


@triton.jit
def invert(a: tl.tensor, i: tl.tensor, j: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """Return the inverses and their info, then LU and its origins, by `kernels/pivot_order.py`."""
    weights = tl.zeros_like(a) + (i == j).to(a.dtype)
    inverse, factors = a, a
    origins = tl.zeros((a.shape[0], 1, a.shape[2]), tl.int32)
    info = tl.zeros((1, 1, a.shape[2]), tl.int32)
    unsafe = info != 0
    LAST: tl.constexpr = _MOST_PASSES if N > 2 else 1
    passes = 0
    while passes <= LAST:
        factors, origins, _, info = factor_lu(a, weights, i, j, N)
        inverse, info = inverse_from(factors, origins, info, i, j, N)
        if passes == 0:
            taken = pick_column(tl.abs(factors * tl.permute(factors, (1, 0, 2))), j < i)
            unsafe = anywhere((i == j) & (taken > _MOST_GROWTH * tl.abs(a))) | (info != 0)
        guide = tl.permute(inverse, (1, 0, 2))
        adds_up = tl.abs(tl.sum(guide * a, 0, keep_dims=True) - 1) < _MOST_GUIDE_ERROR
        estimate = tl.where(passes == 0, tl.permute(a, (1, 0, 2)) / pick_column(a, i == j), 1)
        guide = tl.where(anywhere(~adds_up & (j < N)), estimate, guide)
        weights = tl.where(unsafe, guide, weights)
        passes = tl.where(tl.max(unsafe.to(tl.int32)) != 0, passes, LAST) + 1
    return inverse, info, factors, origins


@triton.jit
def factor_cholesky(a: tl.tensor, i: tl.tensor, j: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """Return the lower factors of whole symmetric matrices, and LAPACK's info."""
    info = tl.zeros((1, 1, a.shape[2]), tl.int32)
    for k in range(N):
        column = pick_column(a, j == k)
        square = pick(column, i == k)
        usable = (square > 0) & (square < float("inf"))
        info = tl.where(~usable & (info == 0), k + 1, info)
        # The plain float32 root flushes subnormal numbers to zero.
        root = tl.sqrt_rn(square) if a.dtype == tl.float32 else tl.sqrt(square)
        column /= root
        reduced = a - column * (pick(a, i == k) / root)
        a = tl.where(j == k, column, tl.where((i > k) & (j > k), reduced, a))
    return tl.where(i >= j, a, 0), info
