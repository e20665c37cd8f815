"""Stop a run whose state is no longer finite, which PyClaw would carry to the end."""

import numpy as np

from petsctorch.claw.state import State
from petsctorch.runtime.together import failing_together


def require_finite(state: State) -> None:
    """Raise FloatingPointError on all ranks, naming a cell, unless q is finite. Collective."""
    partition = state.patch.partition
    with failing_together(partition.comm), np.errstate(all="ignore"):
        # The sum needs no temporary, but may overflow by itself.
        if not np.isfinite(state.q.sum()) and not (finite := np.isfinite(state.q)).all():
            equation, *place = np.unravel_index(finite.argmin(), finite.shape)
            starts = (start for start, _ in partition.ranges)
            cell = tuple(int(at + start) for at, start in zip(place, starts, strict=True))
            raise FloatingPointError(
                f"q[{equation}] is {state.q[equation, *place]} in cell {cell} of the patch at "
                f"t = {state.t:g}; set solver.check_finite = False to go on regardless"
            )
