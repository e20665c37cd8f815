"""Pick the blocks of grid lines out of compressed rows, in one pass over the matrix."""

from typing import Any

import numpy as np

from petsctorch.codegen.cpu.compiler import Kernel, specialised

# An unsigned index spares Numba's test for counting from the end.
_index = np.uint64


@specialised
def gather_line_blocks(blocked: bool, mapped: bool) -> Kernel:
    """Build the kernel that copies entries into `lower`, `diagonal` and `upper`, which are zero.

    Slot s takes the block row `points[s]`, and from it the three block columns `targets[:, s]`,
    each global, or negative for none. A stored column is made global by `column_map` if `mapped`,
    and by adding `first_column` otherwise. `values` is (blocks, b, b), by columns, where b divides
    n and is 1 unless `blocked`. The outputs are (slots, n, n); the couplings may be (slots, n, 1)
    for diagonals, and then `needs_full[0]` is set if that loses an entry.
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
        n, b = diagonal.shape[1], values.shape[1] if blocked else 1
        rows_in_point, full = n // b, lower.shape[2] == n
        for slot in range(_index(first), _index(last)):
            first_row = points[slot] * rows_in_point
            below, own, above = targets[0, slot] * n, targets[1, slot] * n, targets[2, slot] * n
            for row in range(rows_in_point):
                start, stop = starts[_index(first_row + row)], starts[_index(first_row + row + 1)]
                for entry in range(_index(start), _index(stop)):
                    stored = columns[entry]
                    column = column_map[stored] * b if mapped else stored * b + first_column
                    if _index(column - own) < _index(n):
                        for i in range(b):
                            for j in range(b):
                                place = slot, _index(row * b + i), _index(column - own + j)
                                diagonal[place] = values[entry, j, i]
                        continue
                    is_lower = _index(column - below) < _index(n)
                    if not is_lower and _index(column - above) >= _index(n):
                        continue
                    column -= below if is_lower else above
                    for i in range(b):
                        for j in range(b):
                            value = values[entry, j, i]
                            place = slot, _index(row * b + i), _index(column + j if full else 0)
                            if not full and row * b + i != column + j:
                                if value != 0:
                                    needs_full[0] = True
                            elif is_lower:
                                lower[place] = value
                            else:
                                upper[place] = value

    return kernel
