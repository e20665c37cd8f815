"""The kernel that applies packed tiles to vectors, one block in each SIMD lane.

A product reads the tiles strictly in order, and software prefetching would only disturb the
hardware's own; but 16-bit entries take so long to convert that it falls behind. Triangular sweeps
jump about a tile, so they fetch the next one in order meanwhile.
"""

from typing import Any

import numpy as np

from petsctorch.codegen.cpu.compiler import Kernel, inlined, specialised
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
    where,
    zeros,
)
from petsctorch.kernels.narrow import FIXED_POINT_ONE

_SHORTS_IN_A_LINE, _SHORTS_AHEAD = 32, 1024


def row_operations(lanes: int) -> tuple[Kernel, Kernel]:
    """Return inlined `dot` and `add_multiple` over entries `first` to `last` of a stored row."""

    def dot(row: Any, vector: Any, first: int, last: int, total: Any) -> Any:
        for j in range(first, last):
            total += load(row, j * lanes, total) * load(vector, j * lanes, total)
        return total

    def add_multiple(row: Any, vector: Any, first: int, last: int, factor: Any) -> None:
        for j in range(first, last):
            term = load(row, j * lanes, factor) * factor
            store(vector, j * lanes, load(vector, j * lanes, factor) + term)

    return inlined(dot), inlined(add_multiple)


def _tile_operation(form: str, transpose: bool, stored: str, lanes: int) -> Kernel:
    """Return `operation(n, tile, v, y, zero)`, which maps `v` to `y` and may overwrite `v`."""
    dot, add_multiple = row_operations(lanes)
    packed = form == "cholesky"
    lower_step = 1 / FIXED_POINT_ONE if stored == "int16" else 1.0

    line = 64 // np.dtype(stored).itemsize

    @inlined
    def fetch_ahead(n: int, tile: Any, step: int) -> None:
        """Prefetch the share of the next tile that falls to one of two sweeps' 2 n steps."""
        share = ((n + 1) * lanes if packed else 2 * n * lanes) >> 2
        for place in range(0, share, line):
            prefetch(tile, (2 * n + step) * share + place)

    def product(n: int, tile: Any, v: Any, y: Any, zero: Any) -> None:
        """Left to the kernel, which writes out each row before LLVM can reorder the reads."""

    def product_transposed(n: int, tile: Any, v: Any, y: Any, zero: Any) -> None:
        for i in range(n):
            store(y, i * lanes, zero)
        for i in range(n):
            add_multiple(shifted(tile, i * n * lanes), y, 0, n, load(v, i * lanes, zero))

    def lu(n: int, tile: Any, v: Any, y: Any, zero: Any) -> None:
        for i in range(n):
            fetch_ahead(n, tile, i)
            known = dot(shifted(tile, i * n * lanes), y, 0, i, zero) * lower_step
            store(y, i * lanes, load(v, i * lanes, zero) - known)
        for i in range(n - 1, -1, -1):
            fetch_ahead(n, tile, 2 * n - 1 - i)
            row = shifted(tile, i * n * lanes)
            rest = load(y, i * lanes, zero) - dot(row, y, i + 1, n, zero)
            store(y, i * lanes, rest / load(row, i * lanes, zero))

    def lu_transposed(n: int, tile: Any, v: Any, y: Any, zero: Any) -> None:
        for i in range(n):
            fetch_ahead(n, tile, i)
            row = shifted(tile, i * n * lanes)
            solved = load(v, i * lanes, zero) / load(row, i * lanes, zero)
            store(y, i * lanes, solved)
            add_multiple(row, v, i + 1, n, zero - solved)
        for i in range(n - 1, -1, -1):
            fetch_ahead(n, tile, 2 * n - 1 - i)
            factor = load(y, i * lanes, zero) * -lower_step
            add_multiple(shifted(tile, i * n * lanes), y, 0, i, factor)

    def cholesky(n: int, tile: Any, v: Any, y: Any, zero: Any) -> None:
        for i in range(n):
            fetch_ahead(n, tile, i)
            row = shifted(tile, (i * (i + 1) >> 1) * lanes)
            rest = load(v, i * lanes, zero) - dot(row, y, 0, i, zero)
            store(y, i * lanes, rest / load(row, i * lanes, zero))
        for i in range(n - 1, -1, -1):
            fetch_ahead(n, tile, 2 * n - 1 - i)
            row = shifted(tile, (i * (i + 1) >> 1) * lanes)
            solved = load(y, i * lanes, zero) / load(row, i * lanes, zero)
            store(y, i * lanes, solved)
            add_multiple(row, y, 0, i, zero - solved)

    direct = {"product": product, "lu": lu, "cholesky": cholesky}
    transposed = {"product": product_transposed, "lu": lu_transposed}
    return inlined((transposed if transpose else direct)[form])


@specialised
def apply_tiles(
    form: str,
    transpose: bool,
    working: str,
    stored: str,
    start_type: str,
    pivot_type: str,
    lanes: int,
    unrolled_size: int,
    plain_vectors: bool,
) -> Kernel:
    """Build the kernel.

    `plain_vectors` promises one contiguous vector, no `starts` and no partial tile, so that the
    gathers become shuffles.
    """
    real, entry, start, pivot = (
        np.dtype(name).type for name in (working, stored, start_type, pivot_type)
    )
    operation = _tile_operation(form, transpose, stored, lanes)
    scaled, solves, triangular = stored == "int16", form != "product", form == "cholesky"
    dot, by_rows = row_operations(lanes)[0], form == "product" and not transpose
    permutes_x, permutes_out = form == "lu" and not transpose, form == "lu" and transpose

    def kernel(
        first: int,
        last: int,
        size: int,
        count: int,
        values_at: int,
        scales_at: int,
        pivots_at: int,
        starts_at: int,
        x_at: int,
        out_at: int,
        columns: int,
        x_stride: int,
        x_column_stride: int,
        out_stride: int,
        out_column_stride: int,
    ) -> None:
        n = unrolled_size if unrolled_size else size
        v, y = on_stack(n * lanes, real), on_stack(n * lanes, real)
        if plain_vectors:
            columns, x_stride, out_stride, starts_at = 1, 1, 1, 0
        entries = n * (n + 1) >> 1 if triangular else n * n
        zero = zeros(real, lanes)
        lane = lane_numbers(zero)
        for tile in range(first, last):
            values = shifted(pointer(values_at, entry), tile * entries * lanes)
            pivots = shifted(pointer(pivots_at, pivot), tile * n * lanes)
            rows, final = lane, count - 1 - tile * lanes
            if not plain_vectors:  # Padding repeats the last block.
                rows = where(lane > final, final, lane)
            rows, base = rows * n, tile * lanes * n
            if starts_at:
                rows, base = load(pointer(starts_at, start), tile * lanes, lane), 0
            scale = zero + 1
            if scaled:
                scale = load(pointer(scales_at, np.float32), tile * lanes, zero)
                if solves:
                    scale = (zero + 1) / scale
            for column in range(columns):
                x = shifted(pointer(x_at, real), base * x_stride + column * x_column_stride)
                out = shifted(pointer(out_at, real), base * out_stride + column * out_column_stride)
                for i in range(n):
                    if permutes_x:
                        value = gather(x, (rows + load(pivots, i * lanes, rows)) * x_stride)
                    else:
                        value = gather(shifted(x, i * x_stride), rows * x_stride)
                    store(v, i * lanes, value * scale if scaled and triangular else value)
                operation(n, values, v, y, zero)
                for i in range(n):
                    if by_rows:
                        for place in range(0, n * lanes if scaled else 0, _SHORTS_IN_A_LINE):
                            prefetch(values, i * n * lanes + place + _SHORTS_AHEAD)
                        value = dot(shifted(values, i * n * lanes), v, 0, n, zero) * scale
                    else:
                        value = load(y, i * lanes, zero) * scale
                    if permutes_out:
                        scatter(out, (rows + load(pivots, i * lanes, rows)) * out_stride, value)
                    else:
                        scatter(shifted(out, i * out_stride), rows * out_stride, value)

    return kernel
