"""Any other format, through serial PyClaw's own reader or writer. Rank 0 holds the whole frame."""

import copy

from clawpack import pyclaw

from petsctorch.claw.fileio.frame import Frame
from petsctorch.claw.fileio.team import Header, Team
from petsctorch.claw.slabs import Box, part_of
from petsctorch.claw.state import State


def whole_solution(team: Team, names: tuple[str, ...] = ("q", "aux", "p")) -> pyclaw.Solution:
    """Return a serial solution with copies of the team's arrays."""
    states = []
    for state in team.states:
        patch = pyclaw.Patch(copy.deepcopy(state.patch.dimensions))
        patch.level, patch.patch_index = state.patch.level, state.patch.patch_index
        patch.grid.mapc2p = state.grid.mapc2p
        whole = pyclaw.State(patch, state.num_eqn, state.num_aux)
        whole.t, whole.problem_data, whole.mp = state.t, state.problem_data, state.mp
        for name in names:
            if state.for_reading(name) is not None:
                for box, slab in team.slabs_of(state, name):
                    getattr(whole, name)[_index(state, box)] = slab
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


def read(team: Team, frame: Frame, file_format: str) -> None:
    """Read a frame as `pyclaw.Solution.read` does."""
    solution = pyclaw.Solution()
    solution.read(
        frame.number, str(frame.folder), file_format, frame.prefix, frame.with_aux, frame.options
    )
    for whole in solution.states:
        patch = whole.patch
        counts = (whole.num_eqn, whole.num_aux, patch.level, patch.patch_index)
        state = team.add_state(Header(patch.dimensions, whole.t, *counts))
        _share(team, state, "q", whole)
        if whole.num_aux:
            _share(team, state, "aux", whole)


def _share(team: Team, state: State, name: str, whole: pyclaw.State) -> None:
    team.fill(state, name, lambda box: getattr(whole, name)[_index(state, box)])


def _index(state: State, box: Box) -> tuple[slice, ...]:
    return part_of(tuple((0, size) for size in state.patch.partition.sizes), box)
