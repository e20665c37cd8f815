"""The kernel that eliminates along a tile of lines, with pivoting inside each block."""

from typing import Any

import numpy as np

from petsctorch.codegen.cpu.compiler import Kernel, specialised, subroutine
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
    store,
    where,
    zeros,
)
from petsctorch.kernels.block_diagonal._cpu.factor import invert_tile
from petsctorch.kernels.block_diagonal._tiles import LANES
from petsctorch.kernels.coefficients import FULL_KIND
from petsctorch.kernels.lines._pack import CONDITION, FAILED_AT, LARGEST, ROUNDINGS, SMALLEST
from petsctorch.kernels.narrow import FIXED_POINT_ONE
from petsctorch.kernels.pivots import MOST_TRACE_ERROR, SLACK

_POINTS_AHEAD = 2
_SMALLEST_PEAK = float(np.finfo(np.float32).tiny) * FIXED_POINT_ONE


@subroutine
def _larger(first: Any, second: Any) -> Any:
    return where(first < second, second, first)


@subroutine
def _fetch(n: int, values: Any, step: int, kind: int, points: Any, block: Any, zero: Any) -> None:
    """Gather a coefficient into a full block, whose other entries must be zero already."""
    if kind == FULL_KIND:
        for entry in range(n * n):
            store(block, entry * LANES, gather(shifted(values, entry), points * step))
    else:
        for i in range(n):
            store(block, i * (n + 1) * LANES, gather(shifted(values, i * kind), points * step))


@subroutine
def _norm(n: int, full: bool, block: Any, zero: Any) -> Any:
    norm = zero
    for i in range(n):
        row = zero
        if full:
            for j in range(n):
                row += magnitude(load(block, (i * n + j) * LANES, zero))
        else:
            row = magnitude(load(block, i * (n + 1) * LANES, zero))
        norm = _larger(norm, row) + row * 0  # so that NaN and infinity give NaN
    return norm


@subroutine
def _product(
    n: int, full: bool, a: Any, a_steps: Any, b: Any, b_steps: Any, out: Any, zero: Any
) -> None:
    """Set out = a b, where `a` is diagonal unless `full`. Steps are between rows and columns."""
    for i in range(n):
        for j in range(n):
            column = shifted(b, j * b_steps[1])
            if full:
                total = zero
                for m in range(n):
                    entry = load(a, i * a_steps[0] + m * a_steps[1], zero)
                    total += entry * load(column, m * b_steps[0], zero)
            else:
                total = load(a, i * (n + 1) * LANES, zero) * load(column, i * b_steps[0], zero)
            store(out, (i * n + j) * LANES, total)


@subroutine
def _invert_in_place(n: int, block: Any, swaps: Any, zero: Any) -> Any:
    return invert_tile(n, block, swaps, swaps, zero)


@subroutine
def _add(n: int, target: Any, sign: int, block: Any, zero: Any) -> None:
    for entry in range(0, n * n * LANES, LANES):
        store(target, entry, load(target, entry, zero) + load(block, entry, zero) * sign)


@subroutine
def _roundings(
    n: int, inverse: Any, given: Any, taken: Any, counts: Any, limits: Any, zero: Any
) -> Any:
    """Return a pivot's roundings, or NaN. `counts` has the n inherited, then the n carried on."""
    _, _, most_carried, kept = limits
    total = trace = zero
    for i in range(n):
        own = growth = zero
        for j in range(n):
            entry, at = load(inverse, (i * n + j) * LANES, zero), (j * n + i) * LANES
            whole, part = entry * load(given, at, zero), entry * load(taken, at, zero)
            own += magnitude(whole) + magnitude(part)
            trace, growth = trace + whole, growth + part
        trace -= growth
        own, growth = own * load(counts, i * LANES, zero), magnitude(growth)
        carried = load(counts, (n + i) * LANES, zero)
        total += own + growth * carried
        if n > 1:
            growth = where(growth * (SLACK * n) > kept, kept, growth * (SLACK * n))
        own += growth * carried
        store(counts, (n + i) * LANES, where(own > most_carried, most_carried, own))
    return where(magnitude(trace - n) > MOST_TRACE_ERROR, np.nan, total)


@subroutine
def _keep(block: Any, count: int, stride: int, target: Any, lanes: int, zero: Any) -> None:
    for entry in range(count):
        if lanes == LANES:
            store(target, entry * LANES, load(block, entry * stride * LANES, zero))
        else:
            target[entry] = block[entry * stride * LANES]


@subroutine
def _keep_in_fixed_point(block: Any, count: int, target: Any, scales: Any, lanes: int) -> None:
    for lane in range(lanes):
        peak = _SMALLEST_PEAK
        for entry in range(count):
            peak = max(peak, abs(block[entry * LANES + lane]))
        scales[lane] = peak / FIXED_POINT_ONE
        steps = 1 / np.float64(scales[lane])
        for entry in range(count):
            target[entry * lanes + lane] = np.rint(block[entry * LANES + lane] * steps)


@specialised
def factor_lines(working: str, stored: str, coupled: str, lanes: int, fixed_size: int) -> Kernel:
    """Build the kernel for the three dtypes: of the arithmetic, of inverses and of couplings."""
    real, narrow, coupling_type = (np.dtype(name).type for name in (working, stored, coupled))
    scaled = stored == "int16"

    def kernel(
        first: int,
        last: int,
        sizes: Any,
        addresses: Any,
        lower: Any,
        diagonal: Any,
        upper: Any,
        report_at: int,
        corners_at: int,
        limits: Any,
    ) -> None:
        most_roundings, cancellation, _, _ = limits
        size, length, step, coupling_entries, coupling_step = sizes
        lines_at, starts_at, inverses_at, scales_at, lower_at, upper_at = addresses
        n = fixed_size if fixed_size else size
        full = max(lower[2], upper[2]) == FULL_KIND
        block = n * n * LANES
        zero = zeros(real, LANES)
        swaps = on_stack(n * LANES, np.int64)
        plain, flipped = (n * LANES, LANES), (LANES, n * LANES)
        workspace = np.zeros(9 * block + 16, real)
        below = pointer((workspace.ctypes.data + 63) // 64 * 64, real)
        above, inverse = shifted(below, block), shifted(below, 2 * block)
        carried, spare = shifted(below, 3 * block), shifted(below, 4 * block)
        # Up to a sign, `down` is the forward sweep's response to the first point, and `up` carries
        # a value back there. The sum of their products is the first corner of the inverse.
        down, up = shifted(below, 5 * block), shifted(below, 6 * block)
        corner, original = shifted(below, 7 * block), shifted(below, 8 * block)
        counts, report = on_stack(2 * n * LANES, real), pointer(report_at, real)
        lane = lane_numbers(zero)

        # Well-conditioned lines are spared the test of `_pivots.py`, unless junctions need it.
        tile, careful = first, corners_at != 0
        while tile < last:
            slots = where(lane > lanes - 1, lanes - 1, lane) + tile * lanes
            starts = gather(pointer(starts_at, np.int64), slots)
            lines = gather(pointer(lines_at, np.int64), slots)
            rows = lines * (ROUNDINGS + 2 * n)
            for i in range(n):
                inherited = gather(shifted(report, ROUNDINGS + i), rows)
                careful = careful or any_lane(inherited > 1)
                store(counts, i * LANES, inherited)
                store(counts, (n + i) * LANES, zero)
            for entry in range(n * n):
                store(spare, entry * LANES, zero)
            failed_at, smallest = zero - 1, zero + np.inf
            worst = growth = most_growth = largest = zero
            for k in range(length):
                at, points = tile * length + k, starts + k * step
                for slot in range(tile * lanes, (tile + 1) * lanes):
                    soon = pointer(starts_at, np.int64)[slot] + (k + _POINTS_AHEAD) * step
                    for entry in range(0, diagonal[1], 8):
                        prefetch(pointer(diagonal[0], real), soon * diagonal[1] + entry)
                    prefetch(pointer(lower[0], real), soon * lower[1])
                    prefetch(pointer(upper[0], real), soon * upper[1])
                coupling = zero
                if k:
                    _product(n, full, above, flipped, inverse, flipped, carried, zero)  # (W U)ᵀ
                    coupling = _norm(n, full, above, zero)
                if diagonal[2] != FULL_KIND:
                    for entry in range(n * n):
                        store(inverse, entry * LANES, zero)
                for given, scratch in ((lower, below), (upper, above), (diagonal, inverse)):
                    _fetch(n, pointer(given[0], real), given[1], given[2], points, scratch, zero)
                for address, scratch in ((lower_at, below), (upper_at, above)):
                    packed = shifted(pointer(address, coupling_type), at * coupling_step)
                    _keep(scratch, coupling_entries, 1 if full else n + 1, packed, lanes, zero)
                if k:
                    coupling = _larger(coupling, _norm(n, full, below, zero))
                    _product(n, full, below, plain, carried, flipped, spare, zero)
                if careful:
                    for entry in range(0, block, LANES):
                        store(original, entry, load(inverse, entry, zero))
                _add(n, inverse, -1, spare, zero)

                block_norm = _norm(n, True, inverse, zero)
                trouble = _invert_in_place(n, inverse, swaps, zero)
                norm = _norm(n, True, inverse, zero)
                if careful:
                    trouble += _roundings(n, inverse, original, spare, counts, limits, zero)
                fine = trouble + (norm + block_norm) * 0 < most_roundings
                failed_at = where(fine | (failed_at > -1), failed_at, zero + k)
                worst = _larger(worst, norm * (block_norm + coupling))
                growth = norm * coupling * growth + 1
                growth = where(growth > length, length, growth)
                most_growth, largest = _larger(most_growth, growth), _larger(largest, norm)
                smallest = where(norm < smallest, norm, smallest)

                packed_inverse = shifted(pointer(inverses_at, narrow), at * n * n * lanes)
                if scaled:
                    scales = shifted(pointer(scales_at, np.float32), at * lanes)
                    _keep_in_fixed_point(inverse, n * n, packed_inverse, scales, lanes)
                else:
                    _keep(inverse, n * n, 1, packed_inverse, lanes, zero)

                if corners_at and k:
                    _product(n, full, below, plain, down, plain, spare, zero)
                    _product(n, True, inverse, plain, spare, plain, down, zero)
                    _product(n, True, up, plain, carried, flipped, spare, zero)
                    up, spare = spare, up
                    _product(n, True, up, plain, down, plain, spare, zero)
                    _add(n, corner, 1, spare, zero)
                elif corners_at:
                    for entry in range(n * n):
                        value = load(inverse, entry * LANES, zero)
                        store(down, entry * LANES, value)
                        store(corner, entry * LANES, value)
                        store(up, entry * LANES, zero if entry % (n + 1) else zero + 1)

            if not careful and any_lane(worst > cancellation):
                careful = True
                continue
            tile += 1
            scatter(shifted(report, FAILED_AT), rows, failed_at)
            scatter(shifted(report, CONDITION), rows, worst * most_growth * most_growth)
            scatter(shifted(report, LARGEST), rows, largest)
            scatter(shifted(report, SMALLEST), rows, smallest)
            for i in range(n, 2 * n):
                scatter(shifted(report, ROUNDINGS + i), rows, load(counts, i * LANES, zero))
            if corners_at:
                _product(n, True, up, plain, inverse, plain, spare, zero)
                sign = 1 if length % 2 else -1
                corners = pointer(corners_at, real)
                for scratch, factor in ((corner, 1), (spare, sign), (down, sign), (inverse, 1)):
                    for entry in range(n * n):
                        value = load(scratch, entry * LANES, zero) * factor
                        scatter(shifted(corners, entry), lines * (4 * n * n), value)
                    corners = shifted(corners, n * n)
        workspace[0] = 0  # Numba frees an array after its last use, and pointers do not count.

    return kernel
