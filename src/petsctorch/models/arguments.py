"""Check and convert the numbers and arrays that users pass to models."""

import math
import numbers
from typing import Any

import numpy as np
import torch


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


def species_tolerances(atol: Any, species: int | None = None) -> np.ndarray:
    """Return a positive number, or one for each species, as an array of the same shape."""
    values = real_tensor(atol, "atol").cpu().numpy()
    if not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(f"atol must be positive and finite, not {atol}")
    if species is not None and values.shape not in ((), (species,)):
        raise ValueError(f"atol has shape {values.shape}, but there are {species} species")
    return values


def as_torch(values: Any) -> torch.Tensor:
    """Return an array or a tensor as a tensor, shared unless torch cannot take it as it lies."""
    if isinstance(values, np.ndarray) and not (
        values.flags.writeable and values.dtype.isnative and min(values.strides, default=0) >= 0
    ):
        values = values.astype(values.dtype.newbyteorder("="))
    return torch.as_tensor(values)


def real_tensor(values: Any, name: str) -> torch.Tensor:
    """Return numbers, lists, an array or a tensor as a float64 tensor, shared where possible."""
    try:
        if not hasattr(values, "dtype"):  # torch would round Python's floats to float32.
            values = torch.tensor(values, dtype=torch.float64)
        tensor = as_torch(values).detach()
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be real numbers, not {values!r}") from None
    if tensor.is_complex():
        raise TypeError(f"{name} must be real, not {tensor.dtype}")
    return tensor.to(torch.float64)
