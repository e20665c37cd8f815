"""The kernel that sweeps forwards and back along a tile of lines.

The tile's factors are still in the cache for the backward sweep, so memory is crossed once. Full
couplings are too many for software prefetches to keep up with, so they are read strictly upwards,
then strictly downwards, which the processor's own prefetcher follows.
"""

from typing import Any

import numpy as np

from petsctorch.codegen.cpu.compiler import Kernel, specialised, subroutine
from petsctorch.codegen.cpu.lanes import (
    gather,
    load,
    on_stack,
    pointer,
    prefetch,
    scatter,
    shifted,
    store,
    zeros,
)

# Points of a line can lie pages apart, where the processor's own prefetcher does not follow.
_POINTS_AHEAD = 3
# A larger tile would leave the cache again before its turn came.
_LARGEST_PREFETCHED_TILE = 1 << 18


@subroutine
def _row_times(n: int, a: Any, step: int, x: Any, lanes: int, zero: Any) -> Any:
    total = load(a, 0, zero) * load(x, 0, zero)
    for j in range(1, n):
        total += load(a, j * step, zero) * load(x, j * lanes, zero)
    return total


@specialised
def solve_lines(
    working: str, stored: str, coupled: str, lanes: int, fixed_size: int, full: bool
) -> Kernel:
    """Build the kernel for the three dtypes: of vectors, of inverses and of couplings."""
    real, narrow, coupling_type = (np.dtype(name).type for name in (working, stored, coupled))
    scaled = stored == "int16"
    # Each of the two sweeps fetches half of what the next tile will need, in cache lines.
    inverse_stride, coupling_stride = (128 // np.dtype(name).itemsize for name in (stored, coupled))

    def kernel(
        first: int,
        last: int,
        sizes: Any,
        addresses: Any,
        source: Any,
        target: Any,
        ends_at: int,
        columns: int,
        transpose: bool,
    ) -> None:
        size, length, step, coupling_entries, coupling_step = sizes
        lines_at, starts_at, inverses_at, scales_at, lower_at, upper_at = addresses
        n = fixed_size if fixed_size else size
        block = n * n * lanes
        row_step, column_step = (lanes, n * lanes) if transpose else (n * lanes, lanes)
        diagonal_step = lanes if coupling_entries > 1 else 0
        # The transpose takes each coupling from the neighbouring point.
        behind_at, ahead_at = (upper_at, lower_at) if transpose else (lower_at, upper_at)
        shift = coupling_step if transpose else 0
        zero, index = zeros(real, lanes), zeros(np.int64, lanes)
        right = on_stack(n * lanes, real)
        workspace = np.empty(length * n * lanes + 16, real)
        y = pointer((workspace.ctypes.data + 63) // 64 * 64, real)
        ends = pointer(ends_at, real)
        to_next = length if length * block <= _LARGEST_PREFETCHED_TILE else 0

        for task in range(first * columns, last * columns):
            tile = task // columns
            column = task - tile * columns
            starts = shifted(pointer(starts_at, np.int64), tile * lanes)
            rows = load(starts, 0, index) * n
            fetched, points_ahead = starts, _POINTS_AHEAD
            if not full and to_next and tile + 1 < last:
                fetched, points_ahead = shifted(starts, lanes), 0
            b = shifted(pointer(source[0], real), column * source[2])
            out = shifted(pointer(target[0], real), column * target[2])
            lines = load(pointer(lines_at, np.int64), tile * lanes, index)
            end_places = lines * (2 * n * columns) + column
            for visit in range(2 * length):
                forwards = visit < length
                k = visit if forwards else 2 * length - 1 - visit
                at = tile * length + k
                inverse = shifted(pointer(inverses_at, narrow), at * block)
                here = shifted(y, k * n * lanes)

                if not full:
                    upcoming = (tile * length + to_next) * 2 + visit
                    for entry in range(0, block, inverse_stride):
                        prefetch(pointer(inverses_at, narrow), (upcoming * block + entry) >> 1)
                    for entry in range(0, coupling_step, coupling_stride):
                        place = (upcoming * coupling_step + entry) >> 1
                        prefetch(pointer(lower_at, coupling_type), place)
                        prefetch(pointer(upper_at, coupling_type), place)
                if forwards or target[0]:
                    vector, stride = (b, source[1]) if forwards else (out, target[1])
                    soon = (k + points_ahead if forwards else k - points_ahead) * step
                    for lane in range(lanes):
                        prefetch(vector, (fetched[lane] + soon) * n * stride)

                inside = visit != 0 and visit != length
                if inside:
                    coupling = shifted(
                        pointer(behind_at if forwards else ahead_at, coupling_type),
                        at * coupling_step + (-shift if forwards else shift),
                    )
                    x = shifted(here, -n * lanes if forwards else n * lanes)
                    descends = full and not forwards
                    j, way = (n - 1, -1) if descends else (0, 1)
                    for done in range(n):
                        i = j + way * done
                        if full:
                            row = shifted(coupling, i * row_step + j * column_step)
                            value = _row_times(
                                n, row, way * column_step, shifted(x, j * lanes), way * lanes, zero
                            )
                        else:
                            value = load(coupling, i * diagonal_step, zero) * load(
                                x, i * lanes, zero
                            )
                        store(right, i * lanes, zero - value)
                else:
                    for i in range(n):
                        store(right, i * lanes, zero)

                if forwards:
                    for i in range(n):
                        value = gather(shifted(b, (k * step * n + i) * source[1]), rows * source[1])
                        store(right, i * lanes, load(right, i * lanes, zero) + value)
                    if ends_at and target[0] and (k == 0 or k == length - 1):
                        for entry in range(0 if k == 0 else n, 2 * n if k == length - 1 else n):
                            place = entry % n * lanes
                            value = gather(shifted(ends, entry * columns), end_places)
                            store(right, place, load(right, place, zero) - value)

                scale = load(pointer(scales_at, np.float32), at * lanes, zero) if scaled else zero
                for i in range(n):
                    row_start = shifted(inverse, i * row_step)
                    value = _row_times(n, row_start, column_step, right, lanes, zero)
                    if scaled:
                        value = value * scale
                    if not forwards:
                        value += load(here, i * lanes, zero)
                    store(here, i * lanes, value)
                if target[0] and not forwards:
                    for i in range(n):
                        entries = shifted(out, (k * step * n + i) * target[1])
                        scatter(entries, rows * target[1], load(here, i * lanes, zero))

            if not target[0]:
                for entry in range(2 * n):
                    place = (entry if entry < n else (length - 2) * n + entry) * lanes
                    scatter(shifted(ends, entry * columns), end_places, load(y, place, zero))
        workspace[0] = 0  # Numba frees an array after its last use, and `y` does not count as one.

    return kernel
