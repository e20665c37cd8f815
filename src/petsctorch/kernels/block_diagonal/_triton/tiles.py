"""Fill and apply packed tiles. In an apply, one thread holds a whole block of up to 8 rows."""

import torch
import triton.language as tl
from torch import Tensor

from petsctorch.codegen.triton.launch import (
    Kernel,
    columns_of,
    or_else,
    padded,
    programs_for,
    vector_steps,
)
from petsctorch.kernels.block_diagonal._tiles import Tiles
from petsctorch.kernels.block_diagonal._torch import tiles as plain
from petsctorch.kernels.narrow import FIXED_POINT_ONE
from petsctorch.kernels.pivots import MOST_TRACE_ERROR, limits_for
from petsctorch.kernels.small.triton_matrices import (
    anywhere,
    axes,
    factor_cholesky,
    invert,
    not_finite,
    shape_for,
    total_of,
)
from petsctorch.kernels.small.triton_vectors import indices, program, substitute, tiled, times

_ONE = tl.constexpr(FIXED_POINT_ONE)
_MOST_TRACE_ERROR = tl.constexpr(MOST_TRACE_ERROR)

pack, measure = plain.pack, plain.measure


@or_else(plain.factor)
def factor(blocks: Tensor, tiles: Tiles) -> Tensor:
    failed = torch.empty(tiles.count, dtype=torch.bool, device=blocks.device)
    shape, slots = shape_for(tiles.size, each_thread=4), len(tiles.values) * tiles.lanes
    factor_tiles(
        programs_for(slots, shape["B"]),
        *(blocks, tiles.values, tiles.pivots, failed, tiles.count, slots),
        MOST_ROUNDINGS=limits_for(blocks.dtype).roundings,
        FORM=tiles.form,
        LANES=tiles.lanes,
        **shape,
    )
    return failed


@Kernel
def factor_tiles(
    blocks: tl.tensor,
    values: tl.tensor,
    pivots: tl.tensor,
    failed: tl.tensor,
    count: tl.tensor,
    slots: tl.tensor,
    MOST_ROUNDINGS: tl.constexpr,
    FORM: tl.constexpr,
    LANES: tl.constexpr,
    N: tl.constexpr,
    W: tl.constexpr,
    B: tl.constexpr,
) -> None:
    i, j, slot = axes(W, B)
    slot += program() * B
    live = (i < N) & (j < N) & (slot < slots)
    a = tl.load(blocks + (tl.minimum(slot, count - 1) * N + i) * N + j, live, other=0)
    spoilt, mirrored = not_finite(a), tl.permute(a, (1, 0, 2))
    if FORM == "cholesky":
        a = tl.where(i >= j, a, mirrored)
        mirrored = a
    # Every form is judged by the inverse.
    inverse, info, factors, origins = invert(a, i, j, N)
    spoilt |= ~(total_of(tl.abs(inverse * mirrored)) < MOST_ROUNDINGS)
    spoilt |= tl.abs(total_of(inverse * mirrored) - N) > _MOST_TRACE_ERROR
    if FORM == "cholesky":
        a, info = factor_cholesky(a, i, j, N)
        place = tiled(slot, N * (N + 1) // 2, LANES) + (i * (i + 1) // 2 + j) * LANES
        live &= i >= j
    else:
        place = tiled(slot, N * N, LANES) + (i * N + j) * LANES
        if FORM == "lu":
            a = factors
            tl.store(pivots + tiled(slot, N, LANES) + i * LANES, origins, (i < N) & (slot < slots))
        else:
            lopsided = anywhere(a != mirrored)
            a = inverse
            # The sum is formed once and mirrored: a fused multiply-add rounds its terms unalike.
            mean = a * 0.5 + tl.permute(a, (1, 0, 2)) * 0.5
            a = tl.where(lopsided, a, tl.where(i >= j, mean, tl.permute(mean, (1, 0, 2))))
    tl.store(values + place, a, live)
    tl.store(failed + slot, spoilt | (info != 0), slot < count)


@or_else(plain.apply)
def apply(tiles: Tiles, x: Tensor, out: Tensor, transpose: bool) -> None:
    width, columns = padded(tiles.size), columns_of(x)
    # The rows of a larger block stay within one warp, which sums without a barrier.
    warps = 4 if width <= 8 else 1
    each = 32 * warps * min(8, 4 * width) // width
    apply_tiles(
        programs_for(tiles.count, each) * columns,
        *(x, out, tiles.values, tiles.scales, tiles.pivots, tiles.starts, tiles.count, columns),
        # Not knowing x's strides, Triton reads it a block to a thread, as it does the values.
        # Knowing out's, it transposes the result once, and writes whole cache lines.
        *(*vector_steps(x), vector_steps(out)),
        FORM=tiles.form,
        TRANSPOSE=bool(transpose) and tiles.form != "cholesky",
        LANES=tiles.lanes,
        N=tiles.size,
        W=width,
        B=each,
        num_warps=warps,
    )


@Kernel
def apply_tiles(
    x: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    pivots: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    out_steps: tl.tuple,
    FORM: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    LANES: tl.constexpr,
    N: tl.constexpr,
    W: tl.constexpr,
    B: tl.constexpr,
) -> None:
    # Neighbouring programs take the columns of the same blocks, and share them in the cache.
    column = program() % columns
    i, block = indices(W)[:, None], program() // columns * B + indices(B)[None, :]
    live = (i < N) & (block < count)
    first = block * N if starts is None else tl.load(starts + block, block < count, other=0)
    read, written = i, i
    if FORM == "lu":
        origins = tl.load(pivots + tiled(block, N, LANES) + i * LANES, live, other=0).to(tl.int64)
        if TRANSPOSE:
            written = origins
        else:
            read = origins
    y = tl.load(x + (first + read) * x_row + column * x_column, live, other=0)
    scale = None
    unit = None
    if scales is not None:
        scale = tl.load(scales + block, block < count, other=1).to(y.dtype)
        unit = 1 / tl.full((1, 1), _ONE, y.dtype)

    a = values + tiled(block, N * (N + 1) // 2 if FORM == "cholesky" else N * N, LANES)
    if FORM == "product":
        # Scaling first keeps 32767 times a large entry from overflowing.
        y = times(a, y if scales is None else y * scale, i, live, N, LANES, 2, TRANSPOSE)
    elif FORM == "cholesky":
        y = substitute(a, y, i, live, LANES, 0, scale, N, False, False, "packed")
        y = substitute(a, y, i, live, LANES, 0, scale, N, True, False, "packed")
    elif TRANSPOSE:
        y = substitute(a, y, i, live, LANES, N * LANES, scale, N, False, False, "columns")
        y = substitute(a, y, i, live, LANES, N * LANES, unit, N, True, True, "columns")
    else:
        y = substitute(a, y, i, live, N * LANES, LANES, unit, N, False, True, "columns")
        y = substitute(a, y, i, live, N * LANES, LANES, scale, N, True, False, "columns")
    tl.debug_barrier()
    tl.store(out + (first + written) * out_steps[0] + column * out_steps[1], y, live)
