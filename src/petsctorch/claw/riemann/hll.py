"""The two-wave solver of Harten, Lax and van Leer, which needs no eigenvectors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from petsctorch.claw.riemann.contract import RiemannSolver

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
        speeds: Returns a bound on the size of the waves' speeds, or else a pair of bounds on the
            lowest and the highest, which smears less.
        name: What messages call it. By default, the name of `flux`.
    """
    flux_of, speeds_of = _by_name(flux, "flux"), _by_name(speeds, "speeds")

    def bounds(q: Tensor, **given: Any) -> list[Tensor]:
        found = speeds_of(q, **given)
        is_pair = isinstance(found, list | tuple) or getattr(found, "ndim", 0) == 2
        if is_pair and len(found) != 2:
            raise ValueError(f"speeds must return one bound or two, not {len(found)}")
        pair = found if is_pair else (-abs(found), abs(found))
        return [q.new_zeros(()) + bound for bound in pair]

    def normal(
        left: Tensor, right: Tensor, aux_left: Tensor, aux_right: Tensor, **given: Any
    ) -> tuple[list[Vector], Vector]:
        sides = (left, aux_left), (right, aux_right)
        behind, ahead = (flux_of(q, aux=aux, **given) for q, aux in sides)
        if not isinstance(ahead, list | tuple) and ahead.ndim < 2:
            behind, ahead = [behind], [ahead]  # A scalar law needs no list.
        if len(ahead) != len(left):
            raise ValueError(f"the flux has {len(ahead)} entries, but q has {len(left)}")
        (low, high), (next_low, next_high) = (bounds(q, aux=aux, **given) for q, aux in sides)
        jump = [after - before for before, after in zip(behind, ahead, strict=True)]
        return two_waves(left, right, jump, low.minimum(next_low), high.maximum(next_high))

    return RiemannSolver(normal, name=name or getattr(flux, "__name__", "hll"))


def _by_name(function: Callable[..., Any], role: str) -> Callable[..., Any]:
    """Return a function that takes all of the named arguments, and passes on those wanted."""
    signature = inspect.signature(getattr(function, "forward", function))
    takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    names = [name for name in _NAMED if takes_all or name in signature.parameters]
    try:
        signature.bind("q", **dict.fromkeys(names))
    except TypeError as error:
        raise TypeError(
            f"{role} must take q, then any of {', '.join(_NAMED)} by name; it takes {signature}: "
            f"{error}"
        ) from None
    return lambda q, **given: function(q, **{name: given[name] for name in names})
