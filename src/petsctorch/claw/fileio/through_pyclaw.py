"""Write any other format through serial PyClaw. Rank 0 holds the whole frame.

PyClaw's readers are never used, since they unpickle what lies beside a frame.
"""

import copy

from clawpack import pyclaw

from petsctorch.claw.fileio.frame import Frame
from petsctorch.claw.fileio.team import Team
from petsctorch.claw.slabs import in_whole
from petsctorch.claw.state import stored


def whole_solution(team: Team) -> pyclaw.Solution:
    """Return a serial solution with copies of the team's arrays."""
    states = []
    for state in team.states:
        patch = pyclaw.Patch(copy.deepcopy(state.patch.dimensions))
        patch.level, patch.patch_index = state.patch.level, state.patch.patch_index
        patch.grid.mapc2p = state.grid.mapc2p
        whole = pyclaw.State(patch, state.num_eqn, state.num_aux)
        whole.t, whole.problem_data, whole.mp = state.t, state.problem_data, state.mp
        for name in ("q", "aux", "p"):
            if stored(state, name) is not None:
                for box, slab in team.slabs_of(state, name):
                    getattr(whole, name)[in_whole(box)] = slab
        states.append(whole)
    return pyclaw.Solution(states, pyclaw.Domain([state.patch for state in states]))


def write(team: Team, frame: Frame, file_format: str) -> None:
    """Write a frame as `pyclaw.Solution.write` does."""
    pyclaw.Solution().get_write_func(file_format)  # Refuses an unknown format before any work.
    whole_solution(team).write(
        frame.number,
        str(frame.folder),
        file_format,
        frame.prefix or None,
        frame.with_aux,
        frame.options,
        frame.main == "p",
    )
