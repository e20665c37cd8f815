"""Blocks D + U S Vᵀ of one size and rank, unpacked and packed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from petsctorch.kernels.block_layout import members_by_key
from petsctorch.kernels.interleaving import deinterleave


class Piece(NamedTuple):
    """Blocks of one size n and rank r, unpacked."""

    numbers: Tensor  # (count,), on the CPU: each block's place among all the blocks
    starts: Tensor  # (count,), on the CPU: each block's first row
    u: Tensor  # (count, n, r)
    core: Tensor  # (count, r, r)
    v: Tensor  # (count, n, r)
    diagonal: Tensor | None  # (count, n)

    def rows(self) -> Tensor:
        """Return each block's rows, as (count, n)."""
        return (self.starts[:, None] + torch.arange(self.u.shape[1])).to(self.u.device)

    def to(self, device: torch.device) -> "Piece":
        u, core, v = (part.to(device) for part in (self.u, self.core, self.v))
        diagonal = None if self.diagonal is None else self.diagonal.to(device)
        return Piece(self.numbers, self.starts, u, core, v, diagonal)

    def select(self, members: Tensor) -> "Piece":
        if len(members) == len(self.numbers):
            return self
        return Piece._make(None if part is None else part[members] for part in self)

    def by_rank(self, ranks: Tensor) -> Iterator["Piece"]:
        """Split by `ranks`, keeping only that many leading columns of each block."""
        for rank, members in members_by_key(ranks.cpu()):
            u, core, v = self.u[..., :rank], self.core[:, :rank, :rank], self.v[..., :rank]
            yield self._replace(u=u, core=core, v=v).select(members)


@dataclass(slots=True)
class LowRankTiles:
    """Blocks of one size n, rank r and format, interleaved as in `kernels/interleaving.py`.

    All tensors are contiguous.
    u, v: (tiles, r, n, lanes), in the storage format. Their scales are folded into the cores.
    core, solve_core: (tiles, r, r, lanes), S and K; the second only with a diagonal.
    diagonal: (tiles, n, lanes), or None.
    starts: (tiles, lanes), each block's first row in a vector.
    """

    count: int
    numbers: Tensor
    starts: Tensor
    u: Tensor
    v: Tensor
    core: Tensor
    solve_core: Tensor | None
    diagonal: Tensor | None

    @property
    def nbytes(self) -> int:
        held = (
            self.numbers,
            self.starts,
            self.u,
            self.v,
            self.core,
            self.solve_core,
            self.diagonal,
        )
        return sum(tensor.nbytes for tensor in held if tensor is not None)

    def unpacked(self) -> Piece:
        u, v = (deinterleave(t, self.count).mT.to(self.core.dtype) for t in (self.u, self.v))
        diagonal = None if self.diagonal is None else deinterleave(self.diagonal, self.count)
        starts = self.starts.view(-1)[: self.count].cpu()
        return Piece(self.numbers, starts, u, deinterleave(self.core, self.count), v, diagonal)
