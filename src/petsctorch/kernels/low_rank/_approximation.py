"""Approximate dense diagonal blocks by D + U S Vᵀ, a chunk at a time, for a preconditioner."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from petsctorch.kernels.block_layout import Group, Reader
from petsctorch.kernels.errors import SingularBlockError
from petsctorch.kernels.low_rank._compression import diagonal_plus_low_rank
from petsctorch.kernels.low_rank._packed import woodbury_core
from petsctorch.kernels.low_rank._tiles import Piece
from petsctorch.kernels.pivots import limits_for, singular_among

_COMPRESSED_AT_ONCE = 1 << 19  # entries


def approximated(
    groups: Sequence[Group], read: Reader, rank: int | None, tolerance: float
) -> Iterator[Piece]:
    """Yield what `PackedLowRank.fill` takes. The limits are those of `diagonal_plus_low_rank`.

    Raises SingularBlockError for the first blocks that are found singular or not finite.
    """
    for group in groups:
        chunk, starts = max(1, _COMPRESSED_AT_ONCE // group.size**2), group.first_rows()
        for first in range(0, group.blocks, chunk):
            last = min(first + chunk, group.blocks)
            dense = read(group, first, last)
            numbers = group.numbers_of(torch.arange(first, last))
            row_peaks = dense.abs().amax(2)
            usable = (row_peaks.isfinite() & (row_peaks > 0)).all(1).cpu()
            if not usable.all():
                raise SingularBlockError(numbers[~usable].tolist())
            u, s, v, ranks, diagonal = diagonal_plus_low_rank(dense, rank, tolerance)
            whole = Piece(numbers, starts[first:last], u, s.diag_embed(), v, diagonal)
            for piece in whole.by_rank(ranks):
                if lost := _singular_but_for_compression(piece, dense, numbers):
                    raise SingularBlockError(lost)
                yield piece


def _singular_but_for_compression(piece: Piece, dense: Tensor, numbers: Tensor) -> list[int]:
    """Return the singular blocks that stay nearly so. The SVD's error exceeds a rounding."""
    doubtful = woodbury_core(piece)[1] > limits_for(dense.dtype).cancellation
    if not doubtful.any():
        return []
    blocks = dense[torch.searchsorted(numbers, piece.numbers)]
    return piece.numbers[singular_among(blocks, doubtful).cpu()].tolist()
