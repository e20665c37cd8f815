"""Checks of the numbers that users pass to models."""

import math
import numbers
from typing import Any


def finite_number(name: str, value: Any) -> float:
    """Return `value` as a float, or raise an error that names it."""
    if not isinstance(value, numbers.Real) and getattr(value, "ndim", None) != 0:
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


def positive_number(name: str, value: Any, *, or_zero: bool = False) -> float:
    """Return `value` as a finite float above zero, or raise an error that names it."""
    number = finite_number(name, value)
    if number < 0 or (number == 0 and not or_zero):
        raise ValueError(f"{name} must be positive{' or zero' * or_zero}, not {value}")
    return number
