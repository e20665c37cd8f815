"""Find events in time that a long step would pass over.

An error estimate knows only the times at which a step evaluates the rates. So a step may be longer
than `safe_step` only if what depends on the time, sampled that finely, is nearly a polynomial.
"""

import math
from collections.abc import Callable

import torch

# A little under 2%, so that an event of that length holds a sample.
_SHARE_OF_SPAN = 1 / 56
_DEGREE, _ROUGHNESS = 4, 1e-6
# Differences amplify rounding, of which a sample has a few units.
_GAIN = 4 * 2 ** (_DEGREE + 1)
FEWEST_SAMPLES = 8
_EPSILON = torch.finfo(torch.float64).eps


def safe_step(span: float) -> float:
    """Return the longest step that passes over no event lasting 2% of `span`."""
    return span * _SHARE_OF_SPAN


def sample_count(length: float, safe: float) -> int:
    return max(math.ceil(length / safe) + 1, FEWEST_SAMPLES)


def times_across(first: float, length: float, safe: float) -> torch.Tensor:
    """Return evenly spaced times that leave no gap longer than `safe`."""
    ends = torch.tensor([first, length], dtype=torch.float64)
    return sample_times(ends[0], ends[1], sample_count(length, safe))


def sample_times(first: torch.Tensor, length: torch.Tensor, count: int) -> torch.Tensor:
    """Return (count, ...) evenly spaced times, for (...) intervals."""
    shares = torch.linspace(0, 1, count, dtype=torch.float64, device=first.device)
    return first + length * shares.view(-1, *[1] * first.ndim)


def is_rough(samples: torch.Tensor, times: torch.Tensor) -> torch.Tensor:
    """Say for each cell whether its (times, cells, m) `samples` hold an event.

    `times` are evenly spaced, and (times,) or (times, cells). The verdict has no unit.
    """
    lowest, highest = samples.amin(dim=0), samples.amax(dim=0)
    # On a late clock the times themselves are rounded, but that must not hide a jump.
    jitter = (times.abs().amax(dim=0) * _EPSILON / (times[-1] - times[0])).nan_to_num(1.0)
    share = (_ROUGHNESS + _GAIN * jitter).clamp(max=0.5).reshape(-1, 1)
    allowed = share * (highest - lowest) + _GAIN * _EPSILON * highest.maximum(-lowest)
    return ~(samples.diff(n=_DEGREE + 1, dim=0).abs_().amax(dim=0) <= allowed).all(dim=-1)


def forced_terms(
    linearised_at: Callable[[float], tuple[torch.Tensor, torch.Tensor]], times: torch.Tensor
) -> torch.Tensor:
    """Return (2, cells, n): how far forcing moves each rate, and the size that this could make.

    Where forcing sets in gradually, as by 1 + tanh t, its tail is all rounding, of these terms.
    `linearised_at(t)` gives the (cells, n) rates, and the magnitude of the Jacobian's diagonal.
    """
    # The first moment is left out, where a flash would count for the whole span.
    first, *later = times[1:].tolist()
    base, per_span = linearised_at(first)[0], 1 / (times[-1] - times[0])
    terms = base.new_zeros((2, *base.shape))
    for rates, damping in map(linearised_at, later):
        change = (rates - base).abs()
        terms = terms.maximum(torch.stack([change, change / (damping + per_span)]).nan_to_num(0, 0))
    return terms
