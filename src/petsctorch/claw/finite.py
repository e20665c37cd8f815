"""Stop a run with a state that is not finite, or a bad capacity, which PyClaw would finish."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from petsctorch.claw.state import State, stored
from petsctorch.runtime.together import failing_together


def require_finite(state: State, *, is_known: bool = False) -> None:
    """Raise FloatingPointError on all ranks, naming a cell, unless q is finite. Collective.

    `is_known` says that this rank's part has already been found finite.
    """
    with failing_together(state.patch.partition.comm), np.errstate(all="ignore"):
        # The sum needs no temporary, but may overflow by itself.
        if is_known or math.isfinite(state.q.sum()):
            return
        q = state._values["q"].on_host()
        if not (finite := np.isfinite(q)).all():
            equation, *place = np.unravel_index(finite.argmin(), finite.shape)
            raise FloatingPointError(
                f"q[{equation}] is {q[equation, *place]} in cell {_cell(state, place)} of the "
                f"patch at t = {state.t:g}; set solver.check_finite = False to go on regardless"
            )


def require_capacity(state: State) -> None:
    """Raise ValueError on all ranks, naming a cell, unless it is positive. Collective."""
    if not 0 <= state.index_capa < state.num_aux:
        return
    capacity = stored(state, "aux")[state.index_capa]
    with failing_together(state.patch.partition.comm):
        if not capacity.min() > 0:
            place = np.unravel_index((capacity > 0).argmin(), capacity.shape)
            raise ValueError(
                f"the capacity, aux[{state.index_capa}], must be positive, but is "
                f"{capacity[place]} in cell {_cell(state, place)} of the patch at t = {state.t:g}"
            )


def _cell(state: State, place: Iterable[Any]) -> tuple[int, ...]:
    ranges = state.patch.partition.ranges
    return tuple(int(at + start) for at, (start, _) in zip(place, ranges, strict=True))
