"""Decide where either storage may keep its factors in single precision."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from petsctorch.kernels.narrow import ADAPTIVE_TOLERANCE, narrowest_safe, storage_dtypes
from petsctorch.kernels.pages import allocate

Plan = TypeVar("Plan")


def must_stay_wide(precision: str, dtype: torch.dtype, peak: Tensor, condition: Tensor) -> Tensor:
    """Say where single precision is unsafe. Errors pass from row to row, so 16 bits always are."""
    widest = len(storage_dtypes(precision, dtype)) - 1
    is_single = storage_dtypes("single", dtype)[0] == dtype
    return (narrowest_safe(precision, dtype, peak, condition) == widest) | is_single


def rounding_is_harmless(
    precision: str,
    solve: Callable[[Plan, Tensor, Tensor, bool], None],
    narrow: Plan,
    wide: Plan,
    blocks: Tensor,
) -> bool:
    """Under "adaptive", try two plans on a smooth vector, on which errors add up along a sweep."""
    if precision != "adaptive":
        return True
    x, rounded, exact = allocate((3, len(blocks) * blocks.shape[1]), blocks.dtype, blocks.device)
    solve(narrow, x.fill_(1), rounded, False)
    solve(wide, x, exact, False)
    return bool(rounded.sub_(exact).norm() <= ADAPTIVE_TOLERANCE * exact.norm())
