"""Device functions on many small vectors, held as (W, B): padded rows by blocks.

`i` is the (W, 1) row numbers, and `live` masks the padding and a ragged tail. Matrices stay in
memory, behind (1, B) pointers `a`, with `row` and `column` as their strides.
"""

import triton
import triton.language as tl

# Longer loops stay rolled: unrolled, they would take many seconds to compile.
_UNROLLED = tl.constexpr(8)


@triton.jit
def indices(COUNT: tl.constexpr) -> tl.tensor:
    return tl.arange(0, COUNT).to(tl.int64)


@triton.jit
def program() -> tl.tensor:
    return tl.program_id(0).to(tl.int64)


@triton.jit
def pick(x: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Return the one chosen row. It costs nothing where a thread holds a whole block."""
    return tl.sum(tl.where(chosen, x, 0), 0, keep_dims=True)


@triton.jit
def tiled(block: tl.tensor, entries: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Return the place of a block's first entry in (tiles, entries, lanes)."""
    return block // LANES * entries * LANES + block % LANES


@triton.jit
def exchanged(x: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Exchange the rows that two masks choose."""
    return tl.where(first, pick(x, second), tl.where(second, pick(x, first), x))


@triton.jit
def times(
    a: tl.tensor,
    x: tl.tensor,
    i: tl.tensor,
    live: tl.tensor,
    N: tl.constexpr,
    STEP: tl.constexpr,
    KIND: tl.constexpr,
    TRANSPOSE: tl.constexpr,
) -> tl.tensor:
    """Multiply by scalars, diagonals or row-major blocks (KIND 0, 1, 2) with entries STEP apart."""
    if KIND < 2:
        total = tl.load(a + i * (KIND * STEP), live, other=0).to(x.dtype) * x
    else:
        total = tl.zeros_like(x)
        for outer in range(1 if N <= _UNROLLED else N):
            for inner in tl.static_range(N if N <= _UNROLLED else 1):
                j = tl.cast(outer + inner, tl.int64)
                place = j * N + i if TRANSPOSE else i * N + j
                total += tl.load(a + place * STEP, live, other=0).to(x.dtype) * pick(x, i == j)
    return total


@triton.jit
def substitute(
    a: tl.tensor,
    x: tl.tensor,
    i: tl.tensor,
    live: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    scale: tl.tensor,
    N: tl.constexpr,
    UPPER: tl.constexpr,
    UNIT: tl.constexpr,
    READING: tl.constexpr,
) -> tl.tensor:
    """Solve with a triangle of `a`, times `scale` unless that is None. The rest is not read.

    READING is "columns" or "rows", whichever lie together; or "packed", for a lower triangle
    stored row by row with entries `row` apart, or its transpose.
    """
    row, column = tl.cast(row, tl.int64), tl.cast(column, tl.int64)
    for outer in range(1 if N <= _UNROLLED else N):
        for inner in tl.static_range(N if N <= _UNROLLED else 1):
            k = tl.cast(N - 1 - outer - inner if UPPER else outer + inner, tl.int64)
            if READING == "rows":
                place = k * row + i * column
                others = i > k if UPPER else i < k
            else:
                others = i < k if UPPER else i > k
                if READING == "columns":
                    place = i * row + k * column
                else:
                    place = (k * (k + 1) // 2 + i if UPPER else i * (i + 1) // 2 + k) * row
            wanted = others if UNIT else others | (i == k)
            entries = tl.load(a + place, live & wanted, other=1).to(x.dtype)
            if scale is not None:
                entries *= scale
            if READING == "rows":
                x = tl.where(i == k, x - pick(entries * x, live & others), x)
            if not UNIT:
                x = tl.where(i == k, x / entries, x)
            if READING != "rows":
                x = tl.where(others, x - entries * pick(x, i == k), x)
    return x
