"""Apply packed low-rank blocks: one program takes a tile through both of its thin products."""

import triton.language as tl
from torch import Tensor

from petsctorch.codegen.triton.launch import Kernel, columns_of, or_else, padded, vector_steps
from petsctorch.kernels.low_rank import _torch as plain
from petsctorch.kernels.low_rank._tiles import LowRankTiles
from petsctorch.kernels.small.triton_vectors import indices, program

# Beyond these a core outgrows the registers, or a few long blocks leave most of the device idle.
_LARGEST_RANK = 32
_LARGEST_SIZE = 1 << 13


@or_else(plain.apply)
def apply(tiles: LowRankTiles, x: Tensor, out: Tensor, solve: bool, transpose: bool) -> None:
    count, rank, size, lanes = tiles.u.shape
    if not 0 < rank <= _LARGEST_RANK or size > _LARGEST_SIZE:
        plain.apply(tiles, x, out, solve, transpose)
        return
    core = tiles.solve_core if solve and tiles.solve_core is not None else tiles.core
    left, right = (tiles.v, tiles.u) if transpose else (tiles.u, tiles.v)
    width, columns = padded(rank), columns_of(x)
    chunk = min(padded(size), max(4, 1024 // (width * lanes)))
    apply_low_rank(
        count * columns,
        *(x, out, left, core, right, tiles.diagonal, tiles.starts),
        *(tiles.count, size, rank, columns, *vector_steps(x), *vector_steps(out)),
        SOLVE=bool(solve),
        TRANSPOSE=bool(transpose),
        R=width,
        C=chunk,
        LANES=lanes,
        num_warps=min(8, max(1, width * lanes * max(chunk, width) // 256)),
    )


@Kernel
def apply_low_rank(
    x: tl.tensor,
    out: tl.tensor,
    left: tl.tensor,
    core: tl.tensor,
    right: tl.tensor,
    diagonal: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    rank: tl.tensor,
    columns: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    out_row: tl.tensor,
    out_column: tl.tensor,
    SOLVE: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Tensors are (R, C, LANES): the padded rank, a chunk of rows, and the tile's blocks."""
    tile, column = program() // columns, program() % columns
    r, lane = indices(R)[:, None, None], indices(LANES)[None, None, :]
    chunk = indices(C)[None, :, None]
    present = tile * LANES + lane < count
    first = tl.load(starts + tile * LANES + lane).to(tl.int64)
    x += column * x_column
    side = (tile * rank + r) * size * LANES + lane
    if diagonal is not None:
        diagonal += tile * size * LANES + lane

    sums = tl.zeros((R, C, LANES), x.dtype.element_ty)
    done = tl.zeros((), tl.int64)
    while done < size:
        i = done + chunk
        live = present & (i < size)
        own = tl.load(x + (first + i) * x_row, live, other=0)
        if SOLVE:
            own /= tl.load(diagonal + i * LANES, live, other=1)
        sums += tl.load(right + side + i * LANES, live & (r < rank), other=0).to(own.dtype) * own
        done += C

    s = indices(R)[None, :, None]
    place = s * rank + r if TRANSPOSE else r * rank + s
    core += (tile * rank * rank + place) * LANES + lane
    middle = tl.load(core, (r < rank) & (s < rank), other=0)
    weights = tl.sum(middle * tl.sum(sums, 1)[None, :, :], 1, keep_dims=True)
    # The padding must stay zero even if the vector holds an infinity.
    weights = tl.where(r < rank, weights, 0)

    done = tl.zeros((), tl.int64)
    while done < size:
        i = done + chunk
        live = present & (i < size)
        entries = tl.load(left + side + i * LANES, live & (r < rank), other=0)
        y = tl.sum(entries.to(weights.dtype) * weights, 0, keep_dims=True)
        if diagonal is not None:
            own = tl.load(x + (first + i) * x_row, live, other=0)
            d = tl.load(diagonal + i * LANES, live, other=1)
            y = (own + y) / d if SOLVE else d * own + y
        tl.debug_barrier()
        tl.store(out + (first + i) * out_row + column * out_column, y, live)
        done += C
