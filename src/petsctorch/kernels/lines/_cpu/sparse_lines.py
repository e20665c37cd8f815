"""Pick the blocks of grid lines out of compressed rows, in one pass over the matrix."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.codegen.cpu.values import Index, Kind, Value
from petsctorch.kernels.arguments import TYPE_NAMES, address
from petsctorch.kernels.lines._protocol import RowPart
from petsctorch.kernels.small.cpu_products import copy, tail


def gather(parts: Sequence[RowPart], points: Tensor, targets: Tensor, size: int) -> list[Tensor]:
    # Diagonal couplings are tried first, which stops at the first entry that they would lose.
    return _gathered(parts, points, targets, size, False) or _gathered(
        parts, points, targets, size, True
    )


def _gathered(
    parts: Sequence[RowPart], points: Tensor, targets: Tensor, n: int, full: bool
) -> list[Tensor]:
    dtype, coupling = TYPE_NAMES[parts[0].values.dtype], (n, n) if full else (n,)
    # NumPy's zeros cost nothing until they are touched.
    shapes = coupling, (n, n), coupling
    blocks = [torch.from_numpy(np.zeros((len(points), *shape), dtype)) for shape in shapes]
    lost = torch.zeros(1, dtype=torch.uint8, device="cpu")
    for starts, columns, values, column_map, first_column in parts:
        b = values.shape[1]
        run_split(
            _gather(dtype, TYPE_NAMES[starts.dtype], b > 1, column_map is not None, full),
            len(points),
            2 * blocks[1].nbytes,
            *(len(points), n, b, first_column),
            *map(address, (points, targets, starts, columns, column_map, values, *blocks, lost)),
        )
        if lost:
            return []
    return blocks


@traced
def _gather(
    code: Code, dtype: str, index_type: str, blocked: bool, mapped: bool, full: bool
) -> None:
    """Copy entries into blocks that are zero. Sets `lost` if the couplings need to be `full`."""
    first, last, slots, n, stored_size, first_column = code.integers(6)
    points, targets = code.pointer("int64"), code.pointer("int64")
    starts, columns, column_map = (code.pointer(index_type) for _ in range(3))
    values, lowers, diagonals, uppers = (code.pointer(dtype) for _ in range(4))
    lost, kind = code.pointer("uint8"), Kind(dtype)
    b = stored_size if blocked else 1
    rows_in_point = n // b

    def keep_block(stored: Tile, block: Tile, top: Value, left: Value) -> None:
        for i in code.span(0, b):
            copy(code, stored.row(i), tail(block.row(top + i), left), b)

    def keep_diagonal(stored: Tile, diagonal: Tile, top: Value, left: Value) -> None:
        for j in code.span(0, b):
            for i in code.span(0, b):
                for on_diagonal in code.either((top + i).equals(left + j)):
                    if on_diagonal:
                        diagonal[top + i] = stored[i, j]
                        continue
                    with code.when(stored[i, j].differs(0), likely=False):
                        lost[0] = 1
                        code.return_if(code.value(True), 0)

    for slot in code.loop(first, last):
        width: Index = n if full else 1
        lower, upper = (Tile(side + slot * n * width, kind, width) for side in (lowers, uppers))
        diagonal = Tile(diagonals + slot * n * n, kind, n)
        before, own, after = (targets[side * slots + slot] * n for side in range(3))
        keep_coupling = keep_block if full else keep_diagonal
        sides = (own, diagonal, keep_block), (before, lower, keep_coupling)
        for row in code.loop(0, rows_in_point):
            at = points[slot] * rows_in_point + row
            for entry in code.loop(starts[at], starts[at + 1]):
                stored_column = column_map[columns[entry]] if mapped else columns[entry]
                column = stored_column * b + first_column
                stored = Tile(values + entry * b * b, kind, b).transposed()
                for corner, block, keep in (*sides, (after, upper, keep_coupling)):
                    with code.when((column >= corner) & (column < corner + n)):
                        keep(stored, block, row * b, column - corner)
                        code.loops[-1].continue_if(code.value(True))
