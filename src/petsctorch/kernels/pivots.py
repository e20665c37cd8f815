"""Tell a pivot block that is singular but for rounding from one that is only badly scaled.

A pivot S = D − E is a block less what elimination took from it, and W is its inverse. If every
entry of D and E is off by one rounding, det S is off by up to Σᵢⱼ |Wᵢⱼ| (|Dⱼᵢ| + |Eⱼᵢ|) roundings.
No scaling of rows or columns changes that sum, and the pivot fails when it nears 1 / eps.

E also holds the errors of earlier pivots, which add up along a line. So each unknown i carries its
count of roundings on, and the next pivot magnifies that by |(W E)ᵢᵢ|. That is exact for blocks of
one row. In larger ones the unknowns mix, so the count is passed on without growth.

Pivoting inside the block can add more error than that. Then the trace of W S tells: it is n − 1 if
S is singular, whatever error made W finite. Such an error in an earlier pivot is not carried on.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from petsctorch.kernels.pivot_order import invert

MOST_TRACE_ERROR = 0.1
# A count that may not grow must not shrink at every dip of the couplings either.
SLACK = 8


class Limits(NamedTuple):
    """Thresholds for one precision."""

    roundings: float  # A pivot with this many fails.
    cancellation: float  # A pivot that cancels by less fails only for its own roundings.

    @property
    def carried(self) -> float:
        """The most roundings that one pivot passes on to the next."""
        return self.roundings / self.cancellation

    @property
    def kept(self) -> float:
        """The largest share of its roundings that an unknown of a larger block passes on."""
        return 1 - 1 / self.cancellation


@functools.cache
def limits_for(dtype: torch.dtype) -> Limits:
    eps = torch.finfo(dtype).eps
    return Limits(0.25 / eps, eps ** (-1 / 3))


def roundings_of(inverses: Tensor, magnitudes: Tensor) -> Tensor:
    """Return each block's roundings. Both are (..., n, n); the second is |D| + |E|."""
    return (inverses.abs() * magnitudes.mT).sum((-2, -1))


def is_regular(inverses: Tensor, blocks: Tensor) -> Tensor:
    """Say which (..., n, n) blocks pass, if nothing was taken from them."""
    few = roundings_of(inverses, blocks.abs()) < limits_for(blocks.dtype).roundings
    return few & _has_full_rank(inverses, blocks)


def has_cancelled(taken: Tensor, pivots: Tensor) -> Tensor:
    """Say which factored blocks only their inverses can clear.

    Both are (count, n) magnitudes. Each pivot may magnify the errors of those before it.
    """
    ratios, most = (taken / pivots).clamp(min=1), limits_for(taken.dtype).cancellation
    return (ratios.amax(1) > most) | (ratios.prod(1) > most**2)


def singular_among(blocks: Tensor, doubtful: Tensor) -> Tensor:
    """Return the mask `doubtful`, less the (count, n, n) blocks that pass once inverted."""
    chosen = blocks[doubtful]
    inverses, info = invert(chosen)
    return doubtful.masked_scatter(doubtful, (info != 0) | ~is_regular(inverses, chosen))


def _has_full_rank(inverses: Tensor, blocks: Tensor) -> Tensor:
    return ((inverses * blocks.mT).sum((-2, -1)) - blocks.shape[-1]).abs() < MOST_TRACE_ERROR


def judged(
    inverses: Tensor, given: Tensor, taken: Tensor, carried: Tensor, inherited: Tensor | int = 1
) -> tuple[Tensor, Tensor]:
    """Return which pivots `given` − `taken` pass, and the (..., n) roundings that they carry on.

    `carried` is that of the earlier pivots, and `inherited` that of the given entries themselves.
    """
    n, limits = inverses.shape[-1], limits_for(inverses.dtype)
    own = (inverses.abs() * (given.abs() + taken.abs()).mT).sum(-1) * inherited
    growth = (inverses * taken.mT).sum(-1).abs()
    passed_on = growth if n == 1 else (SLACK * n * growth).clamp(max=limits.kept)
    few = (own + growth * carried).sum(-1) < limits.roundings
    onwards = (own + passed_on * carried).clamp(max=limits.carried)
    return few & _has_full_rank(inverses, given - taken), onwards


def clear_cancelled(sums: Tensor, magnitudes: Tensor) -> None:
    """Zero the `sums` that are only the rounding of terms whose sizes add up to `magnitudes`."""
    sums.masked_fill_(sums.abs() * limits_for(sums.dtype).roundings < magnitudes, 0)
