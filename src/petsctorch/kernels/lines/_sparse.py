"""The coefficients of grid lines in a matrix of compressed sparse rows."""

from collections.abc import Sequence

from torch import Tensor

from petsctorch.kernels.lines._protocol import SPARSE_LINES, RowPart


def line_blocks(
    parts: Sequence[RowPart], points: Tensor, targets: Tensor, size: int
) -> list[Tensor]:
    """Copy out the lower, diagonal and upper blocks of some points with `size` rows each.

    Slot s takes the block row `points[s]`, and from it the three block columns `targets[:, s]`,
    which are negative for none. Both are int64. The parts' block size must divide `size`. Each
    result is (slots, size, size), but the couplings are (slots, size) if all are diagonal.
    """
    like = parts[0].values
    points, targets = (indices.to(like.device).contiguous() for indices in (points, targets))
    return SPARSE_LINES.pick(like, size).gather(parts, points, targets, size)
