"""Stop a run whose state is no longer finite, which PyClaw would carry to the end."""

import math

import numpy as np

from petsctorch.claw.state import State
from petsctorch.runtime.together import failing_together


def require_finite(state: State, *, is_known: bool = False) -> None:
    """Raise FloatingPointError on all ranks, naming a cell, unless q is finite. Collective.

    `is_known` says that this rank's part has already been found finite.
    """
    partition = state.patch.partition
    with failing_together(partition.comm), np.errstate(all="ignore"):
        # The sum needs no temporary, but may overflow by itself.
        if is_known or math.isfinite(state.q.sum()):
            return
        q = state._values["q"].on_host()
        if not (finite := np.isfinite(q)).all():
            equation, *place = np.unravel_index(finite.argmin(), finite.shape)
            starts = (start for start, _ in partition.ranges)
            cell = tuple(int(at + start) for at, start in zip(place, starts, strict=True))
            raise FloatingPointError(
                f"q[{equation}] is {q[equation, *place]} in cell {cell} of the patch at "
                f"t = {state.t:g}; set solver.check_finite = False to go on regardless"
            )
