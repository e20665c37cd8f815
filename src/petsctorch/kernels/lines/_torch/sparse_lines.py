"""Pick the blocks of grid lines out of compressed rows, in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from petsctorch.kernels.lines._protocol import RowPart

# Each stored entry of these points takes several temporary indices.
_POINTS_AT_ONCE = 1 << 18


def gather(parts: Sequence[RowPart], points: Tensor, targets: Tensor, size: int) -> list[Tensor]:
    blocks = parts[0].values.new_zeros((3, len(points), size, size))
    for part in parts:
        _copy_entries(part, points, targets, blocks)
    couplings = blocks[::2]
    diagonals = couplings.diagonal(dim1=2, dim2=3)
    if couplings.count_nonzero() == diagonals.count_nonzero():
        couplings = diagonals.contiguous()
    return [couplings[0], blocks[1], couplings[1]]


def _copy_entries(part: RowPart, points: Tensor, targets: Tensor, out: Tensor) -> None:
    starts, columns, values, column_map, first_column = part
    b, device = values.shape[1], out.device
    per_point = out.shape[-1] // b
    # (3, slots, stored rows, stored columns, b, b), each block by columns as `values` is.
    tiles = out.unflatten(3, (per_point, b)).unflatten(2, (per_point, b)).permute(0, 1, 2, 4, 5, 3)
    for first in range(0, len(points), _POINTS_AT_ONCE):
        some = points[first : first + _POINTS_AT_ONCE]
        rows = (some[:, None] * per_point + torch.arange(per_point, device=device)).flatten()
        counts = (starts[rows + 1] - starts[rows]).long()
        row = torch.repeat_interleave(counts)
        skipped = starts[rows] - (counts.cumsum(0) - counts)
        entry = torch.arange(len(row), device=device) + skipped[row]
        stored = columns[entry].long()
        column = (stored if column_map is None else column_map[stored].long()) + first_column // b
        slot = first + row // per_point
        side, hit = (targets[:, slot] == column // per_point).nonzero(as_tuple=True)
        tiles[side, slot[hit], row[hit] % per_point, column[hit] % per_point] = values[entry[hit]]
