"""Narrow storage: factors kept in fewer bits than the arithmetic uses.

"half" is 16-bit fixed point: a block's entries are int16 multiples of one float32 scale. Relative
to the block's norm that is 32 times as accurate as float16, and it has the range of float32.
Rounding treats equal entries alike, so a symmetric block stays symmetric.
"""

import torch
from torch import Tensor

PRECISIONS = ("full", "single", "half", "adaptive")
FIXED_POINT_ONE = 32767
SMALLEST_SCALE = torch.finfo(torch.float32).tiny
ADAPTIVE_TOLERANCE = 1e-2

# The error of a stored entry, relative to the largest in its block.
_ROUNDOFF = {torch.int16: 0.5 / FIXED_POINT_ONE, torch.float32: 2**-24, torch.complex64: 2**-23}
# Leaves room below a block's largest entry for the smaller ones that matter.
_RANGE = 2.0**100


def storage_dtypes(precision: str, dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """Return the dtypes that `precision` may store, from the narrowest to `dtype` itself.

    Complex numbers have no 16-bit format.
    """
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}; got {precision!r}")
    single = torch.complex64 if dtype.is_complex else torch.float32
    narrow = {"full": [], "single": [single]}.get(precision, [torch.int16, single])
    usable = [stored for stored in narrow if stored.is_complex == dtype.is_complex]
    return tuple(dict.fromkeys([*usable, dtype]))


def narrowest_safe(precision: str, dtype: torch.dtype, peak: Tensor, condition: Tensor) -> Tensor:
    """Return an index into `storage_dtypes` for each block, as uint8.

    `peak` is the largest magnitude to store, and `condition` the most by which errors of that
    relative size can grow in a result. "adaptive" keeps the result within its tolerance; "single"
    and "half" give way only where rounding could make a block singular. NaN stays wide.
    """
    tolerance = ADAPTIVE_TOLERANCE if precision == "adaptive" else 1.0
    in_range = (peak < _RANGE) & ((peak > 1 / _RANGE) | (peak == 0))
    choice = torch.zeros_like(peak, dtype=torch.uint8)
    for stored in storage_dtypes(precision, dtype)[:-1]:
        choice += ~(in_range & (condition < tolerance / _ROUNDOFF[stored]))
    return choice


def fixed_point_scale(peak: Tensor) -> Tensor:
    """Return the float32 value of one step for blocks whose largest magnitudes are `peak`."""
    return (peak / FIXED_POINT_ONE).float().clamp_(min=SMALLEST_SCALE)


def write_narrow(target: Tensor, values: Tensor, scale: Tensor | None) -> None:
    """Round `values`, which are overwritten, into `target`. Fixed point needs its `scale`."""
    target.copy_(values if scale is None else values.mul_(1 / scale.to(values.dtype)).round_())


def describe_storage(stored: torch.dtype) -> str:
    """Name a storage format for a report."""
    return "16-bit" if stored == torch.int16 else str(stored).removeprefix("torch.")
