"""Choose the pivots of a block in a way that the units of its rows and columns cannot mislead.

Taking a column's largest entry, as LAPACK does, can cost a trace species all its digits. Here the
diagonal is tried first, and kept unless elimination changes one of its entries by many times its
size. That cannot happen if, in any units, it is diagonally dominant or symmetric and definite.

Otherwise the block is eliminated up to three times more, or once if it has two rows, each time
guided by the last inverse W. Step k takes the row i with the largest |a[i, k] W[k, i]|. These terms
add up to 1, and no scaling changes them. If W is so wrong that they don't, its place is taken the
first time by Jacobi's estimate a[k, i] / a[i, i], and later by 1.
"""

import torch
from torch import Tensor

from petsctorch.kernels.lapack import lu_factor_ex

MOST_GROWTH = 4
MOST_PASSES = 3
MOST_GUIDE_ERROR = 0.5

# On larger blocks LAPACK is so much faster that its pivots are kept if they are nearly as good.
_LARGEST_ALWAYS_REDONE = 32
_SHORTFALL_PER_ROW = 100


def lu_factor(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return what `torch.linalg.lu_factor_ex` does for (count, n, n) blocks, with these pivots."""
    factors, swaps, info = lu_factor_ex(blocks)
    again = (has_exchanges(swaps) | _has_grown(factors, blocks)).nonzero()[:, 0]
    if len(again) and blocks.shape[-1] > _LARGEST_ALWAYS_REDONE:
        again = again[~_is_nearly_guided(factors[again])]
    if len(again):
        factors[again], swaps[again] = _factored_anew(blocks[again])
        info[again] = (factors.diagonal(dim1=1, dim2=2)[again] == 0).any(1).to(info.dtype)
    return factors, swaps, info


def invert(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the inverses of (count, n, n) blocks, and `info`, which a zero pivot makes nonzero."""
    if blocks.shape[-1] == 1:
        return 1 / blocks, (blocks == 0).flatten().int()
    factors, swaps, info = lu_factor(blocks)
    return inverse_from(factors, swaps), info


def inverse_from(factors: Tensor, swaps: Tensor) -> Tensor:
    return torch.linalg.lu_solve(factors, swaps, _identities(factors))


def has_exchanges(swaps: Tensor) -> Tensor:
    return (swaps != _in_order(swaps)).any(1)


def taken_from_pivots(factors: Tensor) -> Tensor:
    """Return Σₖ |l[i, k] u[k, i]| over k < i, as (count, n)."""
    return (factors.tril(-1) * factors.mT).abs().sum(2)


def _identities(blocks: Tensor) -> Tensor:
    return torch.eye(blocks.shape[-1], dtype=blocks.dtype, device=blocks.device).expand_as(blocks)


def _in_order(like: Tensor) -> Tensor:
    """Return the (count, n) swaps that exchange no rows."""
    count, n = like.shape[:2]
    return torch.arange(1, n + 1, dtype=torch.int32, device=like.device).repeat(count, 1)


def _has_grown(factors: Tensor, blocks: Tensor) -> Tensor:
    """Say where pivots on the diagonal were unsafe. A zero pivot counts."""
    given, pivots = (each.diagonal(dim1=1, dim2=2).abs() for each in (blocks, factors))
    return ~((taken_from_pivots(factors) <= MOST_GROWTH * given) & (pivots > 0)).all(1)


def _is_nearly_guided(factors: Tensor) -> Tensor:
    inverses = inverse_from(factors, _in_order(factors))
    best = (factors.tril(-1) * inverses.mT).abs().amax(1)
    chosen = inverses.diagonal(dim1=1, dim2=2).abs()
    return (best < _SHORTFALL_PER_ROW * factors.shape[-1] * chosen).all(1)


def _factored_anew(blocks: Tensor) -> tuple[Tensor, Tensor]:
    factors, swaps = _eliminated_in_order(blocks), _in_order(blocks)
    unsafe = _has_grown(factors, blocks).nonzero()[:, 0]
    if len(unsafe):
        given, guided = blocks[unsafe], (factors[unsafe], swaps[unsafe])
        for done in range(MOST_PASSES if blocks.shape[-1] > 2 else 1):
            guided = _eliminated(given, _weights(inverse_from(*guided), given, not done))
        factors[unsafe], swaps[unsafe] = guided
    return factors, swaps


def _eliminated_in_order(blocks: Tensor) -> Tensor:
    rest = factors = blocks.clone()
    for _ in range(blocks.shape[-1] - 1):
        rest = _after_step(rest)
    return factors


def _after_step(rest: Tensor) -> Tensor:
    """Eliminate the first column in place, and return a view of what is left to do."""
    pivot = rest[:, :1, :1]
    multipliers = rest[:, 1:, :1].div_(pivot.where(pivot != 0, 1))
    return rest[:, 1:, 1:].addcmul_(multipliers, rest[:, :1, 1:], value=-1)


def _weights(inverses: Tensor, blocks: Tensor, is_first: bool) -> Tensor:
    errors = ((inverses.mT * blocks).sum(1, keepdim=True) - 1).abs()
    estimate = blocks.mT / blocks.diagonal(dim1=1, dim2=2)[..., None] if is_first else 1
    return inverses.mT.where((errors < MOST_GUIDE_ERROR).all(2, keepdim=True), estimate).abs()


def _eliminated(blocks: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the factors and swaps for pivots that are the largest times `weights`, which move."""
    a, swaps = blocks.clone(), _in_order(blocks)
    each = torch.arange(len(a), device=a.device)
    for k in range(a.shape[-1] - 1):
        row = k + (a[:, k:, k].abs() * weights[:, k:, k]).nan_to_num_(0).argmax(1)
        swaps[:, k] = row + 1
        for rows in (a, weights):
            rows[:, k], rows[each, row] = rows[each, row], rows[:, k].clone()
        _after_step(a[:, k:, k:])
    return a, swaps
