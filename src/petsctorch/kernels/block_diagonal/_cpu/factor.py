"""The kernels that invert or factor blocks into packed tiles, one block in each SIMD lane."""

from typing import Any

import numpy as np

from petsctorch.codegen.cpu.compiler import Kernel, inlined, specialised
from petsctorch.codegen.cpu.lanes import (
    any_lane,
    gather,
    lane_numbers,
    load,
    magnitude,
    on_stack,
    pointer,
    prefetch,
    scatter,
    shifted,
    square_root,
    store,
    where,
    zeros,
)
from petsctorch.kernels.block_diagonal._tiles import LANES
from petsctorch.kernels.pivots import MOST_TRACE_ERROR

# A block's verdict is 0, 1 if it failed, or this if only its inverse can tell.
DOUBTFUL = 2


@inlined
def _swap(a: Any, fixed: int, chosen: Any, count: int, stride: int, like: Any) -> None:
    """Swap `count` entries, `stride` apart, from entry `fixed` with each lane's from `chosen`."""
    places = chosen * LANES + lane_numbers(chosen)
    for j in range(count):
        base = shifted(a, j * stride * LANES)
        other = gather(base, places)
        scatter(base, places, load(base, fixed * LANES, like))
        store(base, fixed * LANES, other)


@inlined
def _pivot(n: int, a: Any, k: int, zero: Any) -> Any:
    """Bring the largest entry of column `k` to the diagonal, and return the row it was in."""
    row = zeros(np.int64, LANES) + k
    largest = magnitude(load(a, (k * n + k) * LANES, zero))
    for i in range(k + 1, n):
        candidate = magnitude(load(a, (i * n + k) * LANES, zero))
        larger = candidate > largest
        row, largest = where(larger, i, row), where(larger, candidate, largest)
    if any_lane(row != k):
        _swap(a, k * n, row * n, n, 1, zero)
    return row


@inlined
def _eliminate(target: Any, source: Any, first: int, last: int, multiplier: Any) -> None:
    for j in range(first, last):
        term = load(source, j * LANES, multiplier) * multiplier
        store(target, j * LANES, load(target, j * LANES, multiplier) - term)


# Each routine overwrites the tile `a`, and returns 0 in the lanes that succeeded, NaN in others.
# Multipliers come from a division, not a reciprocal, so that equal rows cancel exactly.


@inlined
def invert_tile(n: int, a: Any, swaps: Any, _: Any, zero: Any) -> Any:
    """Gauss-Jordan elimination with row pivoting."""
    asymmetry = trouble = zero
    for i in range(n):
        for j in range(i):
            gap = load(a, (i * n + j) * LANES, zero) - load(a, (j * n + i) * LANES, zero)
            asymmetry += magnitude(gap)
    for k in range(n):
        store(swaps, k * LANES, _pivot(n, a, k, zero))
        source = shifted(a, k * n * LANES)
        pivot = load(source, k * LANES, zero)
        trouble += pivot * 0
        for i in range(n):
            if i != k:
                target = shifted(a, i * n * LANES)
                multiplier = load(target, k * LANES, zero) / pivot
                _eliminate(target, source, 0, n, multiplier)
                store(target, k * LANES, zero - multiplier)
        reciprocal = (zero + 1) / pivot
        for j in range(n):
            store(source, j * LANES, load(source, j * LANES, zero) * reciprocal)
        store(source, k * LANES, reciprocal)
    for k in range(n - 1, -1, -1):
        column = load(swaps, k * LANES, lane_numbers(zero))
        if any_lane(column != k):
            _swap(a, k, column, n, n, zero)
    symmetric = asymmetry == 0
    if any_lane(symmetric):  # CG needs the inverse to be symmetric too, even once it is rounded.
        for i in range(n):
            for j in range(i):
                below, above = (i * n + j) * LANES, (j * n + i) * LANES
                lower, upper = load(a, below, zero), load(a, above, zero)
                mean = lower * 0.5 + upper * 0.5
                store(a, below, where(symmetric, mean, lower))
                store(a, above, where(symmetric, mean, upper))
    return trouble


@inlined
def _lu(n: int, a: Any, order: Any, pivots: Any, zero: Any) -> Any:
    trouble, index = zero, zeros(np.int64, LANES)
    for i in range(n):
        store(order, i * LANES, index + i)
    for k in range(n):
        _swap(order, k, _pivot(n, a, k, zero), 1, 1, index)
        store(pivots, k * LANES, load(order, k * LANES, index))
        source = shifted(a, k * n * LANES)
        pivot = load(source, k * LANES, zero)
        trouble = where(pivot == 0, np.nan, trouble)
        for i in range(k + 1, n):
            target = shifted(a, i * n * LANES)
            multiplier = load(target, k * LANES, zero) / pivot
            store(target, k * LANES, multiplier)
            _eliminate(target, source, k + 1, n, multiplier)
    return trouble


@inlined
def _cholesky(n: int, a: Any, _: Any, __: Any, zero: Any) -> Any:
    trouble = zero
    for i in range(n):
        row = shifted(a, (i * (i + 1) >> 1) * LANES)
        for j in range(i + 1):
            earlier = shifted(a, (j * (j + 1) >> 1) * LANES)
            rest = load(row, j * LANES, zero)
            for k in range(j):
                rest -= load(row, k * LANES, zero) * load(earlier, k * LANES, zero)
            if j < i:
                store(row, j * LANES, rest / load(earlier, j * LANES, zero))
            else:
                trouble = where(rest == 0, np.nan, trouble)
                store(row, j * LANES, square_root(rest))
    return trouble


@inlined
def _keep(_: int, __: Any, ___: Any, ____: Any, zero: Any) -> Any:
    return zero


@inlined
def _has_small_pivot(n: int, a: Any, triangular: bool, cancellation: float, zero: Any) -> Any:
    """Compare each pivot with its column of the upper factor, which bounds its rounding."""
    excess = zero
    for k in range(n):
        first, step = (k * (k + 1) >> 1, 1) if triangular else (k, n)
        pivot = magnitude(load(a, (first + k * step) * LANES, zero))
        column = zero
        for j in range(k):
            column += magnitude(load(a, (first + j * step) * LANES, zero))
        excess = where(column > pivot * cancellation, 1, excess)
    return excess > 0


@specialised
def factor_tiles(job: str, working: str, unrolled_size: int) -> Kernel:
    """Build the kernel that fills tiles from row-major blocks. `job` is a form, or "copy"."""
    real = np.dtype(working).type
    routine = {"copy": _keep, "product": invert_tile, "lu": _lu, "cholesky": _cholesky}[job]
    triangular, inverts, factors = job == "cholesky", job == "product", job in ("lu", "cholesky")

    def kernel(
        first: int,
        last: int,
        size: int,
        count: int,
        blocks_at: int,
        values_at: int,
        pivots_at: int,
        verdicts_at: int,
        most_roundings: float,
        cancellation: float,
    ) -> None:
        n = unrolled_size if unrolled_size else size
        scratch = on_stack(n * LANES, np.int64)
        transposed = on_stack(n * n * LANES if inverts else 0, real)
        entries = n * (n + 1) >> 1 if triangular else n * n
        zero = zeros(real, LANES)
        lane = lane_numbers(zero)
        for tile in range(first, last):
            blocks = shifted(pointer(blocks_at, real), tile * n * n * LANES)
            a = shifted(pointer(values_at, real), tile * entries * LANES)
            final = count - 1 - tile * LANES
            places = where(lane > final, final, lane) * (n * n)
            # Zero times a value is NaN exactly when the value is not finite.
            trouble, entry = zero, 0
            for i in range(n):
                for j in range(n):
                    prefetch(blocks, (n * n + i * n + j) * LANES)
                    value = gather(shifted(blocks, i * n + j), places)
                    if inverts:
                        store(transposed, (j * n + i) * LANES, value)
                    else:
                        trouble += value * 0
                    if j <= i or not triangular:
                        store(a, entry * LANES, value)
                        entry += 1
            pivots = shifted(pointer(pivots_at, np.uint8), tile * n * LANES)
            trouble += routine(n, a, scratch, pivots, zero)
            trace = zero
            for at in range(0, entries * LANES, LANES):
                term = load(a, at, zero) * (load(transposed, at, zero) if inverts else zero)
                trouble, trace = trouble + magnitude(term), trace + term
            if inverts:
                trouble = where(magnitude(trace - n) > MOST_TRACE_ERROR, np.nan, trouble)
            verdict = zeros(np.int64, LANES)
            if factors:
                small = cancellation**0.5 if triangular else cancellation
                verdict = where(_has_small_pivot(n, a, triangular, small, zero), DOUBTFUL, verdict)
            verdict = where(trouble < most_roundings, verdict, zeros(np.int64, LANES) + 1)
            store(pointer(verdicts_at, np.uint8), tile * LANES, verdict)

    return kernel


@specialised
def measure_tiles(working: str, lanes: int) -> Kernel:
    """Build the kernel that finds each block's largest entry and norm."""
    real = np.dtype(working).type

    def kernel(first: int, last: int, n: int, values_at: int, peak_at: int, norm_at: int) -> None:
        zero = zeros(real, lanes)
        for tile in range(first, last):
            a = shifted(pointer(values_at, real), tile * n * n * lanes)
            peak = norm = zero
            for i in range(n):
                row = column = zero
                for j in range(n):
                    value = magnitude(load(a, (i * n + j) * lanes, zero))
                    peak = where(value > peak, value, peak)
                    row += value
                    column += magnitude(load(a, (j * n + i) * lanes, zero))
                norm = where(row > norm, row, norm)
                norm = where(column > norm, column, norm)
            store(pointer(peak_at, real), tile * lanes, peak)
            store(pointer(norm_at, real), tile * lanes, norm)

    return kernel
