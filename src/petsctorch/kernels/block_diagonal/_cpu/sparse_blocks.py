"""Find and copy diagonal blocks of compressed sparse rows on the CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from petsctorch.codegen.cpu.compiler import Kernel, inlined, specialised
from petsctorch.codegen.cpu.lanes import pointer, prefetch, shifted
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.kernels.arguments import TYPE_NAMES, address, unrolled_size

_ROWS_AHEAD = 32


def read(starts: Tensor, columns: Tensor, values: Tensor, rows: Tensor | int, out: Tensor) -> None:
    """See `_torch/sparse_blocks.py`."""
    count, size, _ = out.shape
    b = values.shape[1]
    first_row, listed = (rows, None) if isinstance(rows, int) else (0, rows.long().contiguous())
    aligned = b == size and listed is None and first_row % b == 0
    kernel = _read_blocks(
        "rows" if b == 1 else "aligned" if aligned else "straddling",
        TYPE_NAMES[values.dtype],
        TYPE_NAMES[starts.dtype],
        unrolled_size(size, count),
    )
    tensors = map(address, (starts, columns, values, listed, out))
    run_split(kernel, count, 4 * out.nbytes, size, b, len(starts) - 1, first_row, *tensors)


def detect_sizes(starts: Tensor, columns: Tensor, largest: int) -> Tensor:
    """Return the sizes, up to `largest`, of the diagonal blocks that a pattern suggests.

    Consecutive rows with the same pattern form a block, as the unknowns of a finite-element node
    do. Rows left alone then join while they make a fully stored block, as the species of a cell do.
    """
    sizes = torch.empty(len(starts) - 1, dtype=torch.int64)
    kernel = _detect_sizes(TYPE_NAMES[starts.dtype])
    return sizes[: kernel(len(sizes), largest, *map(address, (starts, columns, sizes)))].clone()


@inlined
def _lower_bound(columns: Any, first: int, last: int, column: int) -> int:
    while first < last:
        middle = (first + last) >> 1
        if columns[middle] < column:
            first = middle + 1
        else:
            last = middle
    return first


@inlined
def _find(starts: Any, columns: Any, row: int, column: int, guess: int) -> int:
    """Return the first place in `row` from `column` on. Most rows are laid out like the last."""
    first, last = starts[row], starts[row + 1]
    if first + guess < last and columns[first + guess] == column:
        return first + guess
    return _lower_bound(columns, first, last, column)


@specialised
def _read_blocks(layout: str, scalar_type: str, index_type: str, unrolled: int) -> Kernel:
    scalar, index = np.dtype(scalar_type).type, np.dtype(index_type).type
    aligned, scalar_rows = layout == "aligned", layout == "rows"
    line = 64 // np.dtype(scalar_type).itemsize

    def kernel(
        first: int,
        last: int,
        size: int,
        b: int,
        stored_rows: int,
        first_row: int,
        starts_at: int,
        columns_at: int,
        values_at: int,
        rows_at: int,
        out_at: int,
    ) -> None:
        n = unrolled if unrolled else size
        if aligned or scalar_rows:
            b = n if aligned else 1
        starts, columns = pointer(starts_at, index), pointer(columns_at, index)
        values = pointer(values_at, scalar)
        guess = 0
        for block in range(first, last):
            out = shifted(pointer(out_at, scalar), block * n * n)
            top = pointer(rows_at, np.int64)[block] if rows_at else first_row + block * n
            for i in range(1 if aligned else n):
                row = first_row // b + block if aligned else (top + i) // b
                place = _find(starts, columns, row, row if aligned else top // b, guess)
                guess, end = place - starts[row], starts[row + 1]
                # The hardware does not foresee a walk that skips most of each row.
                ahead = starts[min(row + _ROWS_AHEAD, stored_rows)] + guess
                length = n * n if aligned else n
                for j in range(0, length, line):
                    prefetch(values, ahead * b * b + j)
                prefetch(values, ahead * b * b + length - 1)
                if aligned:
                    present = place < end and columns[place] == row
                    for k in range(n):
                        for j in range(n):
                            out[k * n + j] = values[(place * n + j) * n + k] if present else 0
                elif scalar_rows and place + n <= end and columns[place + n - 1] == top + n - 1:
                    for j in range(n):
                        out[i * n + j] = values[place + j]
                else:
                    for j in range(n):
                        out[i * n + j] = 0
                    while place < end and columns[place] * b < top + n:
                        for k in range(b):
                            j = columns[place] * b + k - top
                            if 0 <= j < n:
                                out[i * n + j] = values[(place * b + k) * b + top + i - row * b]
                        place += 1

    return kernel


@inlined
def _stores(starts: Any, columns: Any, row: int, first: int, last: int) -> bool:
    """Say whether `row` stores every column from `first` to `last`, inclusive."""
    place = _find(starts, columns, row, first, 0) + last - first
    return place < starts[row + 1] and columns[place] == last


@inlined
def _twins(starts: Any, columns: Any, rows: int, row: int) -> bool:
    """Say whether `row` and the next have the same pattern, which couples them."""
    if row + 1 >= rows:
        return False
    length = starts[row + 1] - starts[row]
    same = length == starts[row + 2] - starts[row + 1]
    for k in range(length):
        same = same and columns[starts[row] + k] == columns[starts[row + 1] + k]
    return same and _stores(starts, columns, row, row, row + 1)


@specialised
def _detect_sizes(index_type: str) -> Kernel:
    index = np.dtype(index_type).type

    def kernel(rows: int, largest: int, starts_at: int, columns_at: int, sizes_at: int) -> int:
        starts, columns = pointer(starts_at, index), pointer(columns_at, index)
        blocks = top = 0
        while top < rows:
            end = top + 1
            while end - top < largest and _twins(starts, columns, rows, end - 1):
                end += 1
            joining = end == top + 1
            while joining and end < min(rows, top + largest):
                joining = not _twins(starts, columns, rows, end)
                for row in range(top, end + 1):
                    joining = joining and _stores(starts, columns, row, top, end)
                end += joining
            pointer(sizes_at, np.int64)[blocks] = end - top
            blocks, top = blocks + 1, end
        return blocks

    return kernel
