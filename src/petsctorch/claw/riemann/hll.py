"""The two-wave solver of Harten, Lax and van Leer, which needs no eigenvectors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from petsctorch.claw.riemann.contract import RiemannSolver, asked_for

if TYPE_CHECKING:  # `petsctorch.claw` exports this module's solver, and must not load torch.
    from torch import Tensor

    from petsctorch.claw.riemann.vectors import Vector

_NAMED = ("aux", "problem_data", "axis")


def two_waves(
    left: Tensor, right: Tensor, flux_jump: Sequence[Any], slowest: Tensor, fastest: Tensor
) -> tuple[list[Vector], Vector]:
    """Return the waves to and from the one state between them that conserves q, and the speeds."""
    first, second = [], []
    for behind, ahead, jump in zip(left, right, flux_jump, strict=True):
        middle = (jump - fastest * ahead + slowest * behind) / (slowest - fastest)
        middle = behind.where(slowest == fastest, middle)  # Any will do, but not 0 / 0.
        first.append(middle - behind)
        second.append(ahead - middle)
    return [first, second], [slowest, fastest]


def hll_solver(
    flux: Callable[..., Any], speeds: Callable[..., Any], *, name: str | None = None
) -> RiemannSolver:
    """Return a Riemann solver for q_t + Σ flux(q, axis)_axis = 0, for split steps and SharpClaw.

    Both functions take q, of shape (num_eqn, n), then any of `aux`, `problem_data` and `axis` by
    name. The solver is robust, but smears contacts more than one that knows all the waves.

    Args:
        flux: Returns a vector like q.
        speeds: Returns a bound on the size of the waves' speeds. It smears less if it returns
            several speeds, in any order, between which those of all waves lie.
        name: What messages call it. By default, the name of `flux`.
    """
    flux_of, speeds_of = _by_name(flux, "flux"), _by_name(speeds, "speeds")

    def bounds(q: Tensor, **given: Any) -> list[Tensor]:
        found = [q.new_zeros(()) + each for each in _entries(speeds_of(q, **given), "speeds")]
        return found if len(found) > 1 else [-abs(found[0]), abs(found[0])]

    def normal(
        left: Tensor, right: Tensor, aux_left: Tensor, aux_right: Tensor, **given: Any
    ) -> tuple[list[Vector], Vector]:
        sides = (left, aux_left), (right, aux_right)
        behind, ahead = (_entries(flux_of(q, aux=aux, **given), "flux") for q, aux in sides)
        if len(ahead) != len(left):
            raise ValueError(f"the flux has {len(ahead)} entries, but q has {len(left)}")
        jump = [after - before for before, after in zip(behind, ahead, strict=True)]
        known = [speed for q, aux in sides for speed in bounds(q, aux=aux, **given)]
        slowest = functools.reduce(lambda a, b: a.minimum(b), known)
        fastest = functools.reduce(lambda a, b: a.maximum(b), known)
        return two_waves(left, right, jump, slowest, fastest)

    return RiemannSolver(normal, name=name or getattr(flux, "__name__", "hll"))


def _entries(result: Any, role: str) -> list[Any]:
    """A scalar law, or one bound, needs no list."""
    is_vector = isinstance(result, list | tuple) or getattr(result, "ndim", 0) > 1
    entries = list(result) if is_vector else [result]
    if not entries or any(entry is None for entry in entries):
        raise ValueError(f"{role} must return tensors or numbers, not {result!r}")
    return entries


def _by_name(function: Callable[..., Any], role: str) -> Callable[..., Any]:
    """Return a function that takes all of the named arguments, and passes on those wanted."""
    names = asked_for(function, role, ["q"], _NAMED)
    return lambda q, **given: function(q, **{name: given[name] for name in names})
