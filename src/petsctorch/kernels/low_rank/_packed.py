"""Packed storage for blocks D + U S Vᵀ, and the core of their solve.

By the Woodbury identity, in a form that never inverts S,

    (D + U S Vᵀ)⁻¹ = D⁻¹ + D⁻¹ U K Vᵀ D⁻¹,    K = −(I + S Vᵀ D⁻¹ U)⁻¹ S.

So a solve reads the same U and V as a product, with another small core between them.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from petsctorch.kernels.block_layout import compact, members_by_key
from petsctorch.kernels.interleaving import LANES, interleave
from petsctorch.kernels.low_rank._protocol import LOW_RANK
from petsctorch.kernels.low_rank._tiles import LowRankTiles, Piece
from petsctorch.kernels.narrow import FIXED_POINT_ONE, narrowest_safe, storage_dtypes
from petsctorch.kernels.pages import allocate
from petsctorch.kernels.pivot_order import invert
from petsctorch.kernels.pivots import limits_for, roundings_of

FAULT = "singular, not finite, or has a zero in its diagonal part"

_Key = TypeVar("_Key")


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

    def blocks_by_size(self) -> Counter[int]:
        return self._counted(lambda pool: pool.u.shape[2])

    def blocks_by_rank(self) -> Counter[int]:
        return self._counted(lambda pool: pool.u.shape[1])

    def blocks_by_storage(self) -> Counter[torch.dtype]:
        return self._counted(lambda pool: pool.u.dtype)

    def _counted(self, key_of: Callable[[LowRankTiles], _Key]) -> Counter[_Key]:
        counts: Counter[_Key] = Counter()
        for pool in self.pools.values():
            counts[key_of(pool)] += pool.count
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
    return Piece._make(None if p[0] is None else torch.cat(p) for p in zip(*pieces, strict=True))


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
    """Return K, or None without a diagonal, and each block's roundings; see `pivots.py`."""
    if piece.diagonal is None:
        return None, torch.zeros(len(piece.u))
    scaled = piece.u / piece.diagonal[..., None]
    update = piece.core @ (piece.v.mT @ scaled)
    identity = torch.eye(update.shape[-1], dtype=update.dtype, device=update.device)
    inverse, info = invert(identity + update)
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

    def tiled(name: str, values: Tensor, dtype: torch.dtype = piece.core.dtype) -> Tensor:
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
        None if solve_core is None else tiled("solve_core", solve_core),
        None if piece.diagonal is None else tiled("diagonal", piece.diagonal),
    )
