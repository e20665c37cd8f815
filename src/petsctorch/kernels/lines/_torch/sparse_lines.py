"""Pick the blocks of grid lines out of compressed rows, in plain torch."""

import torch
from torch import Tensor

# Each stored entry of these points takes several temporary indices.
_POINTS_AT_ONCE = 1 << 18


def gather(
    points: Tensor,
    targets: Tensor,
    starts: Tensor,
    columns: Tensor,
    values: Tensor,
    column_map: Tensor,
    first_column: int,
    out: Tensor,
) -> None:
    """Copy entries into `out`, (3, slots, n, n), as the compiled `gather_line_blocks` does.

    An empty `column_map` means that columns are made global by adding `first_column`.
    """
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
        column = column_map[stored].long() if len(column_map) else stored + first_column // b
        slot = first + row // per_point
        side, hit = (targets[:, slot] == column // per_point).nonzero(as_tuple=True)
        tiles[side, slot[hit], row[hit] % per_point, column[hit] % per_point] = values[entry[hit]]
