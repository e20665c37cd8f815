"""Read compressed rows into an Operator, in plain torch."""

import torch
from torch import Tensor

from petsctorch.kernels.multigrid._operator import Operator
from petsctorch.kernels.multigrid._protocol import REACH, SIDE, SparsePart

# Bounds the temporaries, which take about 200 bytes for each.
_ENTRIES_AT_ONCE = 1 << 21


def scatter(
    part: SparsePart, lines: range, planes: Tensor, operator: Operator, missed: Tensor
) -> None:
    length, n, b = len(operator.space.box[0]), operator.pattern.size, part.values.shape[1]
    rows_in_line = length * n // b
    count = len(part.starts) // rows_in_line
    at_once = max(1, _ENTRIES_AT_ONCE * count // max(part.values.numel(), 1))
    for first in range(lines.start, lines.stop, at_once):
        rows = range(first * rows_in_line, min(first + at_once, lines.stop) * rows_in_line)
        _scatter_rows(part, rows, planes, operator, missed)


def _scatter_rows(
    part: SparsePart, rows: range, planes: Tensor, operator: Operator, missed: Tensor
) -> None:
    space, n, b = operator.space, operator.pattern.size, part.values.shape[1]
    shape, starts = operator.sums.owned.shape[1:], part.starts[rows.start : rows.stop + 1].long()
    stored = slice(int(starts[0]), int(starts[-1]))
    block, column_in_block, row_in_block = part.values[stored].nonzero(as_tuple=True)
    values = part.values[stored][block, column_in_block, row_in_block]
    row = rows.start + torch.searchsorted(starts, block + stored.start, right=True) - 1
    row, column = row * b + row_in_block, part.columns[stored][block].long()
    point = torch.unravel_index(row // n, shape)
    if part.places is None:
        other, j = torch.unravel_index(column * b // n, shape)[::-1], column * b % n
    else:
        *other, j = part.places[column].unbind(1)  # type: ignore[assignment]

    number, is_far = torch.zeros_like(row), torch.zeros_like(row, dtype=torch.bool)
    for axis in (2, 1, 0):
        steps, size = other[axis] - point[2 - axis], space.sizes[axis]
        if space.periodic[axis]:
            steps = steps - size * (2 * steps > size) + size * (2 * steps < -size)
        number, is_far = number * SIDE + steps + REACH, is_far | (steps.abs() > REACH)
    number = ((number * n + row % n) * n + j + column_in_block).masked_fill(is_far, len(planes) - 1)

    link, total = planes[number].unbind(1)
    missed[number[total < 0]] = 1 + row[total < 0] // n
    for array, plane in ((operator.links.owned, link), (operator.sums.owned, total)):
        known = plane >= 0
        place = plane[known], *(along[known] for along in point)
        array.index_put_(place, values[known].to(array.dtype), accumulate=True)
