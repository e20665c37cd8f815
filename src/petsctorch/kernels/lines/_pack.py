"""The packed factors of block-tridiagonal lines.

Block elimination along a line gives W₀ = D₀⁻¹ and Wₖ = (Dₖ − Lₖ Wₖ₋₁ Uₖ₋₁)⁻¹. A solve is then
yₖ = Wₖ (bₖ − Lₖ yₖ₋₁) forwards and xₖ = yₖ − Wₖ Uₖ xₖ₊₁ backwards. So W is the only full block
to store unless the couplings L and U are full themselves.

A tile interleaves `lanes` lines, so that one SIMD vector holds the same entry of each. A last,
partial tile repeats its last line. The back ends, named `lines`, have two functions:

factor(pack, lower, diagonal, upper, report, corners)
    Fills the pack from coefficients shaped (points,), (points, n) or (points, n, n), contiguous
    but for a stride of 0 between points. Writes the pack's lines of `report`, (lines, 4 + 2 n),
    whose columns are named below, and of `corners` unless it is None: (lines, 4, n, n), the corner
    blocks of a line's inverse, row by row. Pivots are judged as `_pivots.py` describes.

solve(pack, b, out, transpose, ends)
    `b` and `out` are (rows,) or (rows, k), with any strides, and may be one tensor. `ends` is None
    or contiguous (lines, 2, n, k), for the first and last points. With `out`, it is subtracted
    from `b` there. If `out` is None, it receives the solution there, and the rest is dropped.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from petsctorch.kernels.block_diagonal._tiles import LANES, interleave
from petsctorch.kernels.pages import allocate

# The report: the first position that failed, or -1; by how much a solve may magnify a relative
# error in the factors; and the largest and smallest infinity norm of W. Then come two counts of
# roundings for each unknown: those in the coefficients, which are given, and those that the
# last pivot carries on.
FAILED_AT, CONDITION, LARGEST, SMALLEST, ROUNDINGS = range(5)

_HARMLESS_PADDING = 1 << 14


@dataclass(frozen=True)
class Lines:
    """The lines along the middle axis of points shaped (outer, length, inner), in C order."""

    outer: int
    length: int
    inner: int

    @property
    def count(self) -> int:
        return self.outer * self.inner if self.length else 0

    @property
    def points(self) -> int:
        return self.count * self.length

    def first_points(self, lines: Tensor) -> Tensor:
        return lines // self.inner * (self.length * self.inner) + lines % self.inner


@dataclass(slots=True)
class LinePack:
    """The factors of some lines in one storage format. All tensors are contiguous."""

    size: int
    step: int  # from one point of a line to the next
    kind: int  # of both couplings
    lines: Tensor  # (tiles, lanes): the number of each line
    starts: Tensor  # (tiles, lanes): its first point
    inverses: Tensor  # (tiles, length, size², lanes): W, row by row
    scales: Tensor | None  # (tiles, length, lanes) float32: the step of int16 inverses
    lower: Tensor  # (tiles, length, size**kind, lanes), or (1, 1, size**kind, lanes) if constant
    upper: Tensor  # likewise

    @classmethod
    def empty(
        cls,
        grid: Lines,
        lines: Tensor,
        size: int,
        kind: int,
        constant: bool,
        stored: torch.dtype,
    ) -> "LinePack":
        """Allocate storage for `lines` of `grid`."""
        padded = len(lines) >= LANES or grid.length * size * size <= _HARMLESS_PADDING
        lanes = LANES if padded else 1
        lines, device = interleave(lines, lanes).contiguous(), lines.device
        blocks = len(lines), grid.length
        scaled = stored == torch.int16
        couplings = (*((1, 1) if constant else blocks), size**kind, lanes)
        return cls(
            size,
            grid.inner,
            kind,
            lines,
            grid.first_points(lines),
            allocate((*blocks, size * size, lanes), stored, device),
            allocate((*blocks, lanes), torch.float32, device) if scaled else None,
            *(allocate(couplings, torch.float32 if scaled else stored, device) for _ in range(2)),
        )

    @property
    def nbytes(self) -> int:
        held = (self.lines, self.starts, self.inverses, self.scales, self.lower, self.upper)
        return sum(tensor.nbytes for tensor in held if tensor is not None)

    @property
    def has_constant_couplings(self) -> bool:
        return self.lower.shape[:2] == (1, 1)
