"""Conditions on a face of the domain.

A value is a number, one for each species, or a function `(x, t)` of points (..., dim) and the
time that returns (...) or (..., species). With n the outward normal, D ∂u/∂n is the inflow.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Dirichlet:
    """u = value."""

    value: Any


@dataclass(frozen=True)
class Neumann:
    """D ∂u/∂n = flux, so a positive flux adds to the domain."""

    flux: Any = 0.0


@dataclass(frozen=True)
class Robin:
    """D ∂u/∂n = transfer (value - u). A function for `transfer` takes `x` alone."""

    transfer: Any
    value: Any = 0.0
