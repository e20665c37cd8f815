"""Apply packed low-rank blocks on the CPU, in one pass over the factors."""

import numpy as np
from torch import Tensor

from petsctorch.codegen.cpu.compiler import Kernel, specialised
from petsctorch.codegen.cpu.lanes import (
    gather,
    lane_numbers,
    load,
    on_stack,
    pointer,
    prefetch,
    scatter,
    shifted,
    store,
    zeros,
)
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.kernels.arguments import TYPE_NAMES, address, vector_layout
from petsctorch.kernels.block_diagonal._cpu.apply import row_operations
from petsctorch.kernels.low_rank import _torch as plain
from petsctorch.kernels.low_rank._packed import LowRankTiles

# The kernel keeps two copies of a block's part of the vector on the stack.
_LARGEST_SIZE = 1 << 14


def apply(tiles: LowRankTiles, x: Tensor, out: Tensor, solve: bool, transpose: bool) -> None:
    """See `_torch/low_rank.py`."""
    count, rank, size, lanes = tiles.u.shape
    if max(size, rank) > _LARGEST_SIZE:
        plain.apply(tiles, x, out, solve, transpose)
        return
    left, right = (tiles.v, tiles.u) if transpose else (tiles.u, tiles.v)
    core = tiles.solve_core if solve else tiles.core
    layout = vector_layout(x, out)
    run_split(
        _apply_low_rank(*(TYPE_NAMES[t.dtype] for t in (x, left, tiles.starts)), lanes),
        count,
        2 * left.nbytes * layout[0],
        size,
        rank,
        solve,
        transpose,
        *map(address, (left, core, right, tiles.diagonal, tiles.starts, x, out)),
        *layout,
    )


@specialised
def _apply_low_rank(working: str, stored: str, start_type: str, lanes: int) -> Kernel:
    real, entry, start = (np.dtype(name).type for name in (working, stored, start_type))
    dot, add_multiple = row_operations(lanes)

    def kernel(
        first: int,
        last: int,
        n: int,
        rank: int,
        solve: bool,
        transpose: bool,
        left_at: int,
        core_at: int,
        right_at: int,
        diagonal_at: int,
        starts_at: int,
        x_at: int,
        out_at: int,
        columns: int,
        x_stride: int,
        x_column_stride: int,
        out_stride: int,
        out_column_stride: int,
    ) -> None:
        v, y = on_stack(n * lanes, real), on_stack(n * lanes, real)
        projected = on_stack(rank * lanes, real)
        zero = zeros(real, lanes)
        for tile in range(first, last):
            left = shifted(pointer(left_at, entry), tile * rank * n * lanes)
            right = shifted(pointer(right_at, entry), tile * rank * n * lanes)
            core = shifted(pointer(core_at, real), tile * rank * rank * lanes)
            diagonal = shifted(pointer(diagonal_at, real), tile * n * lanes)
            starts = shifted(pointer(starts_at, start), tile * lanes)
            rows = load(starts, 0, lane_numbers(zero))
            for column in range(columns):
                x = shifted(pointer(x_at, real), column * x_column_stride)
                out = shifted(pointer(out_at, real), column * out_column_stride)
                for i in range(n):
                    # Where the blocks are neighbours, these are the rows that are needed next.
                    prefetch(x, (starts[0] + (n + i) * lanes) * x_stride)
                    prefetch(out, (starts[0] + i * lanes) * out_stride)
                    value = gather(shifted(x, i * x_stride), rows * x_stride)
                    d = load(diagonal, i * lanes, zero) if diagonal_at else zero
                    store(v, i * lanes, value / d if solve else value)
                    store(y, i * lanes, value if solve else value * d)
                for k in range(rank):
                    store(projected, k * lanes, dot(shifted(right, k * n * lanes), v, 0, n, zero))
                for k in range(rank):
                    weight = zero
                    for j in range(rank):
                        place = (j * rank + k if transpose else k * rank + j) * lanes
                        weight += load(core, place, zero) * load(projected, j * lanes, zero)
                    add_multiple(shifted(left, k * n * lanes), y, 0, n, weight)
                for i in range(n):
                    value = load(y, i * lanes, zero)
                    if solve:
                        value /= load(diagonal, i * lanes, zero)
                    scatter(shifted(out, i * out_stride), rows * out_stride, value)

    return kernel
