"""Compress dense blocks to low rank, or to a diagonal plus low rank."""

import math
import numbers
from typing import NamedTuple

import torch
from torch import Tensor

_OVERSAMPLING = 4


class Compressed(NamedTuple):
    """Blocks diag(diagonal) + u diag(s) vᵀ, each using only its first `ranks` columns."""

    u: Tensor
    s: Tensor
    v: Tensor
    ranks: Tensor
    diagonal: Tensor | None = None


def check_limits(rank: int | None, tolerance: float | None) -> None:
    """Raise ValueError unless a rank and a tolerance make sense."""
    if rank is not None and (not isinstance(rank, numbers.Integral) or rank < 0):
        raise ValueError(f"rank must be an integer that is not negative; got {rank!r}")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be finite and not negative; got {tolerance!r}")


def truncated(blocks: Tensor, rank: int | None, tolerance: float) -> Compressed:
    """Keep, of finite (count, n, n) blocks, the singular values above `tolerance` × the largest."""
    u, s, v = _decomposed(blocks, None)
    ranks = (s.abs() > tolerance * s[:, :1].abs())[:, :rank].sum(1)
    return _trimmed(Compressed(u, s, v, ranks))


def diagonal_plus_low_rank(blocks: Tensor, rank: int | None, tolerance: float) -> Compressed:
    """Approximate finite (count, n, n) blocks B, with no zero row, by D + L as preconditioners.

    L keeps the singular values of |D|^-½ (B - D) |D|^-½ above `tolerance`, at most `rank` of them.
    A positive definite block stays so.
    """
    own = blocks.diagonal(dim1=1, dim2=2)
    own = own.where(own != 0, blocks.abs().amax(2))
    best, error = _around(blocks, own, rank, tolerance)
    if blocks.shape[-1] >= 6 and rank != 0:
        hidden = _hidden_diagonal(blocks, rank)
        sound = hidden.isfinite() & (hidden.abs() > 1e-10 * own.abs())
        if _is_hermitian(blocks):
            hidden = hidden.real.to(hidden.dtype)
            sound &= (hidden.real > 0) | (own.real < 0)
        other, other_error = _around(blocks, hidden.where(sound, own), rank, tolerance)
        better = (other_error < error) | ((other_error == error) & (other.ranks < best.ranks))
        for kept, new in zip(best, other, strict=True):
            assert kept is not None
            assert new is not None
            kept[better] = new[better]
    return _trimmed(best)


def _trimmed(wide: Compressed) -> Compressed:
    width = int(wide.ranks.max()) if len(wide.ranks) else 0
    u, s, v = (part[..., :width].clone() for part in wide[:3])
    return wide._replace(u=u, s=s, v=v)


def _around(
    blocks: Tensor, diagonal: Tensor, rank: int | None, tolerance: float
) -> tuple[Compressed, Tensor]:
    """Compress what `diagonal` leaves. Also return the error, or the tolerance if that is more."""
    root = diagonal.abs().sqrt()[..., None]
    u, s, v = _decomposed((blocks - diagonal.diag_embed()) / (root * root.mT), rank)
    sizes = torch.nn.functional.pad(s.abs(), (0, 1))
    ranks = (sizes[:, :rank] > tolerance).sum(1)
    error = sizes.gather(1, ranks[:, None])[:, 0].clamp(min=tolerance)
    return Compressed(u * root, s, v * root, ranks, diagonal), error


def _hidden_diagonal(blocks: Tensor, rank: int | None) -> Tensor:
    """Return D if the blocks are D + L with L of low rank.

    The block's own diagonal is no good, since L without its diagonal has full rank. But for
    disjoint index sets, L[K, K] = L[K, J] L[I, J]⁺ L[I, K], and those three parts are free of D.
    """
    size = blocks.shape[-1]
    kept = size // 4 if rank is None else min(rank, size // 3)
    diagonal = blocks.diagonal(dim1=1, dim2=2).clone()
    for first in range(3):
        k, i, j = (slice((first + shift) % 3, None, 3) for shift in range(3))
        left, s, right = torch.linalg.svd(blocks[:, i, j], full_matrices=False)
        significant = s[:, :kept] > size * torch.finfo(s.dtype).eps * s[:, :1]
        weights = torch.where(significant, 1 / s[:, :kept], 0)[:, None]
        rows, columns = blocks[:, k, j] @ right[:, :kept].mH, left[..., :kept].mH @ blocks[:, i, k]
        diagonal[:, k] -= (rows * weights * columns.mT).sum(2)
    return diagonal


def _is_hermitian(blocks: Tensor) -> bool:
    if blocks.numel():  # The squares in a norm would overflow, or vanish.
        peak = blocks.abs().amax((1, 2), keepdim=True)
        blocks = blocks / peak.where(peak > 0, 1)
    gap = (blocks - blocks.mH).norm(dim=(1, 2))
    return bool((gap <= 64 * torch.finfo(blocks.dtype).eps * blocks.norm(dim=(1, 2))).all())


def _decomposed(blocks: Tensor, rank: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return u, s, v with blocks ≈ u diag(s) vᵀ and |s| descending; exact without a `rank`."""
    size, hermitian = blocks.shape[-1], _is_hermitian(blocks)
    basis = None
    if rank is not None and 2 * (rank + _OVERSAMPLING) <= size:
        # Subspace iteration, from a generator of its own so that results repeat.
        seeded = torch.Generator().manual_seed(0)
        basis = torch.randn(size, rank + _OVERSAMPLING, generator=seeded, device="cpu").to(blocks)
        for matrix in (blocks, blocks.mH, blocks):
            basis = torch.linalg.qr(matrix @ basis).Q
        blocks = basis.mH @ blocks @ basis if hermitian else basis.mH @ blocks
    if hermitian:  # An SVD cut between eigenvalues λ and -λ would not be symmetric.
        s, u = torch.linalg.eigh(blocks)
        order = s.abs().argsort(1, descending=True)
        s, u = s.gather(1, order), u.take_along_dim(order[:, None], 2)
    else:
        u, s, right = torch.linalg.svd(blocks, full_matrices=False)
    if basis is not None:
        u = basis @ u
    return u, s.to(u.dtype), u.conj().resolve_conj() if hermitian else right.mT
