"""The kernel of block elimination along lines. It follows `_torch/lines.py` step by step."""

import triton
import triton.language as tl

from petsctorch.codegen.triton.launch import Kernel
from petsctorch.kernels.lines._pack import ROUNDINGS
from petsctorch.kernels.lines._triton.solve import first_of_its_line
from petsctorch.kernels.narrow import FIXED_POINT_ONE
from petsctorch.kernels.pivots import MOST_TRACE_ERROR, SLACK
from petsctorch.kernels.small.triton_matrices import axes, invert, largest, norm, product, total_of
from petsctorch.kernels.small.triton_vectors import program, tiled

_ONE = tl.constexpr(FIXED_POINT_ONE)
_ROUNDINGS, _MOST_TRACE_ERROR, _SLACK = map(tl.constexpr, (ROUNDINGS, MOST_TRACE_ERROR, SLACK))
_SMALLEST_SCALE = tl.constexpr(2.0**-126)


@triton.jit
def _entry(i: tl.tensor, j: tl.tensor, N: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    return i * N + j if KIND == 2 else i * KIND + j * 0


@triton.jit
def _read(
    values: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    live: tl.tensor,
    N: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    """Return coefficients of any kind as full blocks."""
    return tl.load(values + _entry(i, j, N, KIND), live if KIND == 2 else live & (i == j), other=0)


@triton.jit
def _by_column(a: tl.tensor) -> tl.tensor:
    """Return the sums of the columns, as a column."""
    return tl.permute(tl.sum(a, 0, keep_dims=True), (1, 0, 2))


@Kernel
def factor_lines(
    diagonal: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    diagonal_step: tl.tensor,
    lower_step: tl.tensor,
    upper_step: tl.tensor,
    lines: tl.tensor,
    starts: tl.tensor,
    inverses: tl.tensor,
    scales: tl.tensor,
    packed_lower: tl.tensor,
    packed_upper: tl.tensor,
    report: tl.tensor,
    corners: tl.tensor,
    slots: tl.tensor,
    length: tl.tensor,
    step: tl.tensor,
    MOST_ROUNDINGS: tl.constexpr,
    MOST_CARRIED: tl.constexpr,
    KEPT: tl.constexpr,
    DIAGONAL_KIND: tl.constexpr,
    LOWER_KIND: tl.constexpr,
    UPPER_KIND: tl.constexpr,
    KIND: tl.constexpr,
    CONSTANT: tl.constexpr,
    LANES: tl.constexpr,
    N: tl.constexpr,
    W: tl.constexpr,
    B: tl.constexpr,
) -> None:
    i, j, slot = axes(W, B)
    slot += program() * B
    length = length.to(tl.int64)
    live = (i < N) & (j < N) & (slot < slots)
    point = tl.load(starts + slot, slot < slots, other=0)
    inverses += tiled(slot, length * N * N, LANES) + (i * N + j) * LANES
    coupling_place = tiled(slot, length * N**KIND, LANES) + _entry(i, j, N, KIND) * LANES
    stored = live if KIND == 2 else live & (i == j) & (i <= KIND * N)
    if CONSTANT:
        stored &= slot < LANES

    inverse = tl.zeros((W, W, B), diagonal.dtype.element_ty)
    before, total = inverse, inverse
    down = inverse - ((i == j) & (i < N)).to(inverse.dtype)
    up = -down
    worst = tl.zeros((1, 1, B), inverse.dtype)
    growth, most_growth, most, least = worst, worst, worst, worst + float("inf")
    failed_at = tl.full((1, 1, B), -1, tl.int64)
    line, present = first_of_its_line(lines, slot, slots)
    report += line * (_ROUNDINGS + 2 * N)
    inherited = tl.load(report + _ROUNDINGS + i, (i < N) & (slot < slots), other=0)
    roundings = tl.zeros_like(inherited)
    k = tl.zeros((), tl.int64)
    while k < length:
        given = _read(diagonal + point * diagonal_step, i, j, live, N, DIAGONAL_KIND)
        below = _read(lower + point * lower_step, i, j, live, N, LOWER_KIND)
        above = _read(upper + point * upper_step, i, j, live, N, UPPER_KIND)
        place = coupling_place + k * (N**KIND * LANES)
        if k < (1 if CONSTANT else length):
            tl.store(packed_lower + place, below, stored)
            tl.store(packed_upper + place, above, stored)
        coupling, taken = tl.zeros_like(worst), tl.zeros_like(given)
        if k > 0:
            carried = product(inverse, before, i, j, N)
            taken = product(below, carried, i, j, N)
            coupling = tl.maximum(norm(below), norm(before))
            if corners is not None:
                down, up = product(below, down, i, j, N), -product(up, carried, i, j, N)
        block = given - taken
        inverse, info, _, _ = invert(block, i, j, N)
        mirrored = tl.permute(inverse, (1, 0, 2))
        own = _by_column(tl.abs(mirrored) * (tl.abs(given) + tl.abs(taken))) * inherited
        magnified = tl.abs(_by_column(mirrored * taken))
        regular = tl.sum(own + magnified * roundings, 0, keep_dims=True) < MOST_ROUNDINGS
        regular &= tl.abs(total_of(mirrored * block) - N) < _MOST_TRACE_ERROR
        if N > 1:
            magnified = tl.minimum(_SLACK * N * magnified, KEPT)
        roundings = tl.minimum(own + magnified * roundings, MOST_CARRIED)
        before = above
        if corners is not None:
            down = -product(inverse, down, i, j, N)
            total += product(up, down, i, j, N)

        entries = inverse
        if scales is not None:
            scale = tl.maximum((largest(tl.abs(inverse)) / _ONE).to(tl.float32), _SMALLEST_SCALE)
            tl.store(scales + tiled(slot, length, LANES) + k * LANES, scale, slot < slots)
            entries = tl.floor(inverse / scale + 0.5)
        tl.store(inverses + k * (N * N * LANES), entries, live)

        size, block_size = norm(inverse), norm(block)
        failed = (info != 0) | ~regular | ~(size + block_size < float("inf"))
        failed_at = tl.where(failed & (failed_at < 0), k, failed_at)
        worst = tl.maximum(worst, size * (block_size + coupling))
        growth = tl.minimum(1 + size * coupling * growth, length.to(worst.dtype))
        most_growth = tl.maximum(most_growth, growth)
        most, least = tl.maximum(most, size), tl.minimum(least, size)
        point += step
        k += 1

    tl.store(report, failed_at.to(worst.dtype), present)
    tl.store(report + 1, worst * most_growth * most_growth, present)
    tl.store(report + 2, most, present)
    tl.store(report + 3, least, present)
    tl.store(report + _ROUNDINGS + N + i, roundings, (i < N) & present)
    if corners is not None:
        corners += (4 * line * N + i) * N + j
        tl.store(corners, total, live & present)
        tl.store(corners + N * N, product(up, inverse, i, j, N), live & present)
        tl.store(corners + 2 * N * N, down, live & present)
        tl.store(corners + 3 * N * N, inverse, live & present)
