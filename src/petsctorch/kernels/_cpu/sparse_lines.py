"""Pick the blocks of grid lines out of compressed rows, in one pass over the matrix."""

from typing import Any

from petsctorch.kernels._cpu.compiler import Kernel, specialised


@specialised
def gather_line_blocks() -> Kernel:
    """Build the kernel that copies entries into `lower`, `diagonal` and `upper`, which are zero.

    Slot s takes the block row `points[s]`, and from it the three block columns `targets[:, s]`,
    each global, or negative for none. A stored column is made global by `column_map` if that has
    entries, and by adding `first_column` otherwise. `values` is (blocks, b, b), by columns, where
    b divides n. The outputs are (slots, n, n); the couplings may be (slots, n, 1) for diagonals,
    and then `needs_full[0]` is set if that loses an entry.
    """

    def kernel(
        first: int,
        last: int,
        points: Any,
        targets: Any,
        starts: Any,
        columns: Any,
        values: Any,
        column_map: Any,
        first_column: int,
        lower: Any,
        diagonal: Any,
        upper: Any,
        needs_full: Any,
    ) -> None:
        n, b = diagonal.shape[1], values.shape[1]
        rows_in_point, mapped, full = n // b, len(column_map) > 0, lower.shape[2] == n
        for slot in range(first, last):
            first_row = points[slot] * rows_in_point
            below, own, above = targets[0, slot] * n, targets[1, slot] * n, targets[2, slot] * n
            for row in range(rows_in_point):
                for entry in range(starts[first_row + row], starts[first_row + row + 1]):
                    stored = columns[entry]
                    column = column_map[stored] * b if mapped else stored * b + first_column
                    if own <= column < own + n:
                        if b == 1:
                            diagonal[slot, row, column - own] = values[entry, 0, 0]
                            continue
                        side, column = 1, column - own
                    elif below <= column < below + n:
                        side, column = 0, column - below
                    elif above <= column < above + n:
                        side, column = 2, column - above
                    else:
                        continue
                    for i in range(row * b, row * b + b):
                        for j in range(column, column + b):
                            value = values[entry, j - column, i - row * b]
                            if side == 1:
                                diagonal[slot, i, j] = value
                            elif not full and i != j:
                                if value != 0:
                                    needs_full[0] = True
                            elif side == 0:
                                lower[slot, i, j if full else 0] = value
                            else:
                                upper[slot, i, j if full else 0] = value

    return kernel
