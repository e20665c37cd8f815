"""Apply packed low-rank blocks in plain torch, on any device."""

import torch
from torch import Tensor

from petsctorch.kernels.interleaving import deinterleave
from petsctorch.kernels.low_rank._tiles import LowRankTiles


def apply(tiles: LowRankTiles, x: Tensor, out: Tensor, solve: bool, transpose: bool) -> None:
    if x.ndim == 1:
        x, out = x[:, None], out[:, None]
    rows = tiles.starts.view(-1, 1)[: tiles.count] + torch.arange(tiles.u.shape[2], device=x.device)
    packed_core = tiles.solve_core if solve and tiles.solve_core is not None else tiles.core
    left, core, right = (
        deinterleave(part, tiles.count).to(x.dtype) for part in (tiles.u, packed_core, tiles.v)
    )
    if transpose:
        left, core, right = right, core.mT, left
    d = 0 if tiles.diagonal is None else deinterleave(tiles.diagonal, tiles.count)[..., None]
    own = x[rows]
    low_rank = left.mT @ (core @ (right @ (own / d if solve else own)))
    out[rows] = (own + low_rank) / d if solve else d * own + low_rank
