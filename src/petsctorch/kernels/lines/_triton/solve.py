"""The kernel that sweeps along lines and back."""

import triton
import triton.language as tl

from petsctorch.codegen.triton.launch import Kernel
from petsctorch.kernels.small.triton_vectors import indices, program, tiled, times


@triton.jit
def first_of_its_line(lines: tl.tensor, slot: tl.tensor, slots: tl.tensor) -> tl.tuple:
    """Return each slot's line, and a mask without the padding, whose repeated line would race."""
    line = tl.load(lines + slot, slot < slots, other=-1)
    before = tl.load(lines + slot - 1, (slot > 0) & (slot < slots), other=-1)
    return line, line != before


@Kernel
def solve_lines(
    b: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    lines: tl.tensor,
    starts: tl.tensor,
    inverses: tl.tensor,
    scales: tl.tensor,
    behind: tl.tensor,
    ahead: tl.tensor,
    slots: tl.tensor,
    length: tl.tensor,
    step: tl.tensor,
    columns: tl.tensor,
    b_row: tl.tensor,
    b_column: tl.tensor,
    out_row: tl.tensor,
    out_column: tl.tensor,
    TRANSPOSE: tl.constexpr,
    FINDS_ENDS: tl.constexpr,
    KIND: tl.constexpr,
    CONSTANT: tl.constexpr,
    LANES: tl.constexpr,
    N: tl.constexpr,
    W: tl.constexpr,
    B: tl.constexpr,
) -> None:
    """`behind` and `ahead` are the couplings of the forward and of the backward sweep."""
    column, length = program() % columns, length.to(tl.int64)
    i, slot = indices(W)[:, None], program() // columns * B + indices(B)[None, :]
    line, present = first_of_its_line(lines, slot, slots)
    live = (i < N) & present
    rows = tl.load(starts + slot, present, other=0) * N + i
    b += rows * b_row + column * b_column
    out += rows * out_row + column * out_column
    b_step, out_step = step.to(tl.int64) * N * b_row, step.to(tl.int64) * N * out_row
    inverses += tiled(slot, length * N * N, LANES)
    if scales is not None:
        scales += tiled(slot, length, LANES)
    COUPLING_STEP: tl.constexpr = 0 if CONSTANT else N**KIND * LANES
    place = slot % LANES if CONSTANT else tiled(slot, length * N**KIND, LANES)
    # The transpose takes each coupling from the neighbouring point.
    behind += place - TRANSPOSE * COUPLING_STEP
    ahead += place + TRANSPOSE * COUPLING_STEP
    if ends is not None:
        first_end = ends + (2 * line * N + i) * columns + column
        last_end = ends + ((2 * line + 1) * N + i) * columns + column

    y = tl.zeros((W, B), b.dtype.element_ty)
    k = tl.zeros((), tl.int64)
    while k < length:
        at = tl.full((1, 1), k, tl.int64)  # The interpreter cannot mask by a scalar.
        given = tl.load(b + k * b_step, live, other=0)
        if ends is not None and not FINDS_ENDS:
            given -= tl.load(first_end, live & (at == 0), other=0)
            given -= tl.load(last_end, live & (at == length - 1), other=0)
        given -= times(behind + k * COUPLING_STEP, y, i, live & (at > 0), N, LANES, KIND, TRANSPOSE)
        if scales is not None:
            given *= tl.load(scales + k * LANES, present, other=0)
        y = times(inverses + k * (N * N * LANES), given, i, live, N, LANES, 2, TRANSPOSE)
        tl.debug_barrier()
        tl.store(out + k * out_step, y, live)
        k += 1
    if FINDS_ENDS:
        tl.store(last_end, y, live)
    tl.debug_barrier()
    k = length - 2
    while k >= 0:
        own = tl.load(out + k * out_step, live, other=0)
        coupled = times(ahead + k * COUPLING_STEP, y, i, live, N, LANES, KIND, TRANSPOSE)
        if scales is not None:
            coupled *= tl.load(scales + k * LANES, present, other=0)
        y = own - times(inverses + k * (N * N * LANES), coupled, i, live, N, LANES, 2, TRANSPOSE)
        if not FINDS_ENDS:
            tl.debug_barrier()
            tl.store(out + k * out_step, y, live)
        k -= 1
    if FINDS_ENDS:
        tl.store(first_end, y, live)
