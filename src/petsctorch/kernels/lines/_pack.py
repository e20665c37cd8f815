"""The packed factors of block-tridiagonal lines.

The block Thomas algorithm finds W₀ = D₀⁻¹ and Wₖ = (Dₖ − Lₖ Wₖ₋₁ Uₖ₋₁)⁻¹. A solve is then
yₖ = Wₖ (bₖ − Lₖ yₖ₋₁) forwards and xₖ = yₖ − Wₖ Uₖ xₖ₊₁ backwards. So W is the only full block
to store unless the couplings L and U are full themselves. Lines are interleaved as the blocks of
`kernels/interleaving.py` are.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from petsctorch.kernels.interleaving import LANES, interleave
from petsctorch.kernels.pages import allocate

# The report: the first position that failed, or -1; by how much a solve may magnify a relative
# error in the factors; and the largest and smallest infinity norm of W. Then come two counts of
# roundings for each unknown: those in the coefficients, which are given, and those that the
# last pivot carries on. In infinity norms, with S = W⁻¹ and cₖ = max(‖Lₖ‖, ‖Uₖ₋₁‖), the
# magnification is estimated as max ‖Wₖ‖ (‖Sₖ‖ + cₖ) × (max gₖ)², where errors pile up in a sweep
# by gₖ = min(1 + ‖Wₖ‖ cₖ gₖ₋₁, length).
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
