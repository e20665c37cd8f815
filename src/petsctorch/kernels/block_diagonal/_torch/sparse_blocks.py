"""Copy diagonal blocks out of compressed sparse rows, in plain torch."""

import torch
from torch import Tensor


def read(starts: Tensor, columns: Tensor, values: Tensor, rows: Tensor | int, out: Tensor) -> None:
    count, size, _ = out.shape
    b, width = values.shape[1], len(starts)
    if isinstance(rows, int):
        rows = rows + size * torch.arange(count, device=out.device)
    index = rows.long()[:, None] + torch.arange(size, device=out.device)
    first, last = int(index[0, 0]) // b, int(index[-1, -1]) // b + 1
    stored = slice(int(starts[first]), int(starts[last]))
    if stored.start == stored.stop:
        out.zero_()
        return
    row_of = first + torch.repeat_interleave(starts[first : last + 1].diff()).long()
    keys = row_of * width + columns[stored]
    i, j = index[:, :, None], index[:, None, :]
    wanted = i // b * width + j // b
    places = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    out.copy_(torch.where(keys[places] == wanted, values[stored][places, j % b, i % b], 0))
