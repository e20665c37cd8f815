"""Check and convert the numbers and arrays that users pass to models."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from petsctorch.codegen.tracing.calls import tensors_in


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


def real_tensor(values: Any, name: str, *, followed: bool = False) -> torch.Tensor:
    """Return numbers, lists, an array or a tensor as a float64 tensor, shared where possible.

    It is detached, unless it is to be `followed` by autograd.
    """
    try:
        if isinstance(values, list | tuple) and any(t.requires_grad for t in tensors_in(values)):
            values = torch.stack([real_tensor(each, name, followed=followed) for each in values])
        elif not hasattr(values, "dtype"):  # torch would round Python's floats to float32.
            values = torch.tensor(values, dtype=torch.float64)
        tensor = as_torch(values) if followed else as_torch(values).detach()
    except (TypeError, ValueError, RuntimeError):
        if isinstance(values, list | tuple) and any(t.numel() > 1 for t in tensors_in(values)):
            raise TypeError(
                f"{name} is a {type(values).__name__} of tensors; join the species with "
                "torch.stack([...], dim=-1)"
            ) from None
        raise TypeError(f"{name} must be real numbers, not {values!r}") from None
    if tensor.is_complex():
        raise TypeError(f"{name} must be real, not {tensor.dtype}")
    return tensor.to(torch.float64)


def species_values(
    given: Any, name: str, points: tuple[int, ...], species: int, *, followed: bool = False
) -> torch.Tensor:
    """Return a number, one per species, or values at `points`, as (points or ones, species)."""
    values = real_tensor(given, name, followed=followed)
    if species > 1 and values.shape == points == (species,) and hasattr(given, "dtype"):
        raise ValueError(
            f"{name} has shape ({species},), which fits both the species and this rank's cells; "
            f"give it shape (1, {species}) for species, or ({species}, 1) for cells"
        )
    if values.ndim <= 1 and values.shape in ((), (species,)):
        return values.expand(*(1 for _ in points), species)
    if values.shape == points:
        values = values[..., None]
    if values.ndim != len(points) + 1 or any(
        size not in (1, full) for size, full in zip(values.shape, (*points, species), strict=True)
    ):
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}; it must be a number, or of shape "
            f"({species},), {points} or {(*points, species)}"
        )
    return values.expand(*values.shape[:-1], species)


def evaluated(
    given: Any, name: str, species: int, x: torch.Tensor, *time: float, followed: bool = False
) -> torch.Tensor:
    """As `species_values`, after calling `given` at the points `x` if it is a function."""
    points = tuple(x.shape[:-1])
    if callable(given):
        given = real_tensor(given(x, *(x.new_tensor(t) for t in time)), name, followed=followed)
        # One value a point, even on a line with as many points as there are species.
        given = given[..., None] if given.shape == points else given
    return species_values(given, name, points, species, followed=followed)


def require_not_negative(values: torch.Tensor, name: str, *, finite: bool = True) -> torch.Tensor:
    bad = ~(values >= 0) | (values.isinf() & finite)
    if bad.any():
        raise ValueError(f"{name} must be finite and not negative, but has {values[bad][0]:g}")
    return values


def species_names(species: Sequence[str] | int) -> tuple[str, ...]:
    """Return distinct names, from those or from their number."""
    if isinstance(species, numbers.Integral):
        names = tuple(f"u{index}" for index in range(species))
    else:
        names = (species,) if isinstance(species, str) else tuple(species)  # type: ignore[arg-type]
    if not names or len(set(names)) < len(names) or not all(isinstance(n, str) for n in names):
        raise ValueError(f"species must be a positive number or distinct names, not {species!r}")
    return names
