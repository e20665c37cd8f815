"""VTK's legacy format for ParaView and VisIt, on the computational grid. It needs no VTK."""

import math

import numpy as np

from petsctorch.claw.fileio.frame import Frame
from petsctorch.claw.fileio.team import Team
from petsctorch.claw.state import stored
from petsctorch.runtime.atomic import replacing

PREFIX = "claw"
MARKER = "{prefix}{number}.vtk"
_SCALAR = np.dtype(">f8")


def write(team: Team, frame: Frame) -> None:
    """Write q, and aux if asked, as cell arrays with a component for each value."""
    if len(team.states) != 1:
        raise ValueError(f"the vtk format holds one patch, not {len(team.states)}")
    state = team.states[0]
    patch, names = state.patch, [frame.main, *["aux"] * frame.with_aux]
    cells = math.prod(patch.num_cells_global)

    def triple(numbers: list[float], absent: int) -> str:
        return " ".join(map(str, [*numbers, absent, absent][:3]))

    with replacing(frame.path(MARKER)) as partial, open(partial, "wb") as file:
        file.write(
            f"# vtk DataFile Version 3.0\nPyClaw solution at t = {state.t}\nBINARY\n"
            f"DATASET STRUCTURED_POINTS\n"
            f"DIMENSIONS {triple([n + 1 for n in patch.num_cells_global], 1)}\n"
            f"ORIGIN {triple(patch.lower_global, 0)}\nSPACING {triple(patch.delta, 1)}\n"
            f"CELL_DATA {cells}\nFIELD values {len(names)}\n".encode()
        )
        for name in names:
            file.write(f"{name} {len(stored(state, name))} {cells} double\n".encode())
            for _, slab in team.slabs_of(state, name):
                file.write(slab.ravel("F").astype(_SCALAR).data)
            file.write(b"\n")
