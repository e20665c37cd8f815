"""Packed storage for blocks D + U S Vᵀ, and their Woodbury solve.

(D + U S Vᵀ)⁻¹ = D⁻¹ + D⁻¹ U K Vᵀ D⁻¹ with K = -(I + S Vᵀ D⁻¹ U)⁻¹ S, so a solve reads the same U
and V as a product, with another small core between them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from petsctorch.kernels.block_diagonal._layout import compact, members_by_key
from petsctorch.kernels.block_diagonal._tiles import LANES, deinterleave, interleave
from petsctorch.kernels.lapack import inv_ex
from petsctorch.kernels.low_rank._protocol import LOW_RANK
from petsctorch.kernels.narrow import FIXED_POINT_ONE, narrowest_safe, storage_dtypes
from petsctorch.kernels.pages import allocate
from petsctorch.kernels.pivots import limits_for, roundings_of

FAULT = "singular, not finite, or has a zero in its diagonal part"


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
        values: list[Any] = [None if part is None else part.to(device) for part in self[2:]]
        return Piece(self.numbers, self.starts, *values)

    def select(self, members: Tensor) -> "Piece":
        if len(members) == len(self.numbers):
            return self
        chosen: list[Any] = [None if part is None else part[members] for part in self]
        return Piece(*chosen)

    def by_rank(self, ranks: Tensor) -> Iterator["Piece"]:
        """Split by `ranks`, keeping only that many leading columns of each block."""
        for rank, members in members_by_key(ranks.cpu()):
            u, core, v = self.u[..., :rank], self.core[:, :rank, :rank], self.v[..., :rank]
            yield self._replace(u=u, core=core, v=v).select(members)


@dataclass(slots=True)
class LowRankTiles:
    """Blocks of one size n, rank r and format, interleaved as in `_tiles.py`; all contiguous.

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


class PackedLowRank:
    """A pool of tiles for each combination of size, rank and storage format."""

    def __init__(self, precision: str, like: Tensor) -> None:
        self._precision = precision
        self._stored = storage_dtypes(precision, like.dtype)
        self._apply = LOW_RANK.pick(like, 1).apply
        self.pools: dict[tuple[int, int, torch.dtype], LowRankTiles] = {}

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self.pools.values())

    def blocks_by(self, what: str) -> Counter[Any]:
        """Count the blocks of each "size", "rank" or "storage"."""
        counts: Counter[Any] = Counter()
        for key, pool in self.pools.items():
            counts[key[("size", "rank", "storage").index(what)]] += pool.count
        return counts

    def apply(self, x: Tensor, out: Tensor, solve: bool, transpose: bool) -> None:
        for pool in self.pools.values():
            self._apply(pool, x, out, solve, transpose)

    @torch.no_grad()
    def fill(self, pieces: Iterable[Piece]) -> list[int]:
        """Take new values, reusing pools that keep their shape. Return the failed blocks."""
        waiting: dict[tuple[int, int, torch.dtype], list[Piece]] = defaultdict(list)
        for whole in pieces:
            if whole.u.shape[:2].numel():
                for stored, piece in self._by_format(whole):
                    waiting[piece.u.shape[1], piece.u.shape[2], stored].append(piece)
        before = {key: self.pools.get(key) for key in waiting}
        self.pools, failed = {}, []
        for key, old in before.items():
            piece = _concatenated(waiting.pop(key))
            # A core computed from the rounded U and V inverts the rounded block exactly.
            solve_core, roundings = woodbury_core(piece)
            usable = roundings < limits_for(piece.core.dtype).roundings
            self.pools[key] = _packed(piece, solve_core, key[2], old)
            failed += piece.numbers[~usable.cpu()].tolist()
        return sorted(failed)

    def _by_format(self, piece: Piece) -> Iterator[tuple[torch.dtype, Piece]]:
        if len(self._stored) == 1 or not piece.u.numel():
            yield self._stored[-1], piece
            return
        unit = _with_unit_columns(piece)
        peak = unit.core.abs().amax((1, 2))
        formats = narrowest_safe(self._precision, piece.u.dtype, peak, _condition(unit))
        for index, members in members_by_key(formats.cpu()):
            stored = self._stored[index]
            wide = stored == piece.u.dtype
            yield stored, piece.select(members) if wide else _rounded(unit.select(members), stored)


def _concatenated(pieces: list[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    parts: list[Any] = [None if p[0] is None else torch.cat(p) for p in zip(*pieces, strict=True)]
    return Piece(*parts)


def _with_unit_columns(piece: Piece) -> Piece:
    left, right = (side.abs().amax(1, keepdim=True) for side in (piece.u, piece.v))
    u, v = piece.u / left.where(left > 0, 1), piece.v / right.where(right > 0, 1)
    return piece._replace(u=u, core=piece.core * (left.mT * right), v=v)


def _rounded(unit: Piece, stored: torch.dtype) -> Piece:
    if stored != torch.int16:
        return unit._replace(u=unit.u.to(stored).to(unit.u), v=unit.v.to(stored).to(unit.v))
    u, v = ((side * FIXED_POINT_ONE).round_() for side in (unit.u, unit.v))
    return unit._replace(u=u, core=unit.core / FIXED_POINT_ONE**2, v=v)


def _condition(unit: Piece) -> Tensor:
    """Bound how much errors in the entries of U and V, which are at most 1, grow in a solve."""

    def norm_bound(left: Tensor, core: Tensor, right: Tensor) -> Tensor:
        return (left[:, :, None] * core.abs() * right[:, None, :]).sum((1, 2))

    u, v = unit.u.norm(dim=1), unit.v.norm(dim=1)
    error = torch.full_like(u, unit.u.shape[1] ** 0.5)
    solve_core = woodbury_core(unit)[0]
    if unit.diagonal is None or solve_core is None:
        return 2 * error[:, 0]
    scaled_u, scaled_v = (
        (side / unit.diagonal[..., None]).norm(dim=1) for side in (unit.u, unit.v)
    )
    inverse_norm = 1 / unit.diagonal.abs().amin(1) + norm_bound(scaled_u, solve_core, scaled_v)
    return inverse_norm * (norm_bound(error, unit.core, v) + norm_bound(u, unit.core, error))


def woodbury_core(piece: Piece) -> tuple[Tensor | None, Tensor]:
    """Return K, or None without a diagonal, and each block's roundings; see `_pivots.py`."""
    if piece.diagonal is None:
        return None, torch.zeros(len(piece.u))
    scaled = piece.u / piece.diagonal[..., None]
    update = piece.core @ (piece.v.mT @ scaled)
    identity = torch.eye(update.shape[-1], dtype=update.dtype, device=update.device)
    inverse, info = inv_ex(identity + update)
    magnitudes = identity.abs() + piece.core.abs() @ (piece.v.abs().mT @ scaled.abs())
    finite = (piece.diagonal.isfinite() & piece.diagonal.reciprocal().isfinite()).all(1)
    return -inverse @ piece.core, roundings_of(inverse, magnitudes).where(
        finite & (info == 0), torch.inf
    )


def _packed(
    piece: Piece, solve_core: Tensor | None, stored: torch.dtype, old: LowRankTiles | None
) -> LowRankTiles:
    count, size, _ = piece.u.shape
    # Padding must stay small, and a tile's part of the vectors must stay in the cache.
    lanes = LANES if count >= 4 * LANES and size <= 256 else 1

    def tiled(name: str, values: Tensor | None, dtype: torch.dtype = piece.core.dtype) -> Any:
        if values is None:
            return None
        values, target = interleave(values, lanes), getattr(old, name, None)
        if target is None or target.shape != values.shape:
            target = allocate(tuple(values.shape), dtype, values.device)
        return target.copy_(values)

    return LowRankTiles(
        count,
        compact(piece.numbers),
        compact(interleave(piece.starts, lanes), piece.u.device),
        tiled("u", piece.u.mT, stored),
        tiled("v", piece.v.mT, stored),
        tiled("core", piece.core),
        tiled("solve_core", solve_core),
        tiled("diagonal", piece.diagonal),
    )
