"""3D acoustics with 4 equations and 2 aux fields, on any of PyClaw's back ends."""

import contextlib
import importlib
import tempfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from petsctorch.runtime import solo

SERIAL, PETCLAW, OURS = "clawpack.pyclaw", "clawpack.petclaw", "petsctorch.claw"

# For each case, the solver's class and its settings.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "classic": ("ClawSolver3D", {}),
    "classic, unsplit": ("ClawSolver3D", {"dimensional_split": False}),
    "SharpClaw SSP104": ("SharpClawSolver3D", {}),
    "SharpClaw RK4": (
        "SharpClawSolver3D",
        {
            "time_integrator": "RK",
            "a": np.diag([0.5, 0.5, 1.0], -1),
            "b": np.array([1, 2, 2, 1]) / 6,
            "c": np.array([0, 0.5, 0.5, 1]),
            "cfl_max": 0.7,
        },
    ),
}


def back_end(name: str) -> ModuleType:
    """Import a back end, away from the user's folder, in which PyClaw would start a log."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        module = importlib.import_module(name)
        importlib.import_module("clawpack.riemann")
    if name == PETCLAW:
        _let_petclaw_start()
    return module


def _let_petclaw_start() -> None:
    """Give petsc4py back the old names that PetClaw's solvers use."""
    from petsc4py import PETSc

    class DA(PETSc.DMDA):
        createGlobalVector = PETSc.DMDA.createGlobalVec
        createLocalVector = PETSc.DMDA.createLocalVec

    vars(PETSc).setdefault("DA", DA)


def on_whole_arrays(script: Callable[[], Any]) -> Any:
    """Call a function on rank 0, as `petsctorch claw` runs a serial script. Collective."""
    from mpi4py import MPI

    orders, result = MPI.COMM_WORLD.Dup(), None
    if orders.rank:
        solo.obey(orders)
    else:
        alone = solo.Solo(orders)
        alone.start_petsc()
        alone.settle()
        result = script()
        alone.rejoin()
    orders.Free()
    return result


def acoustics(pyclaw: Any, case: str, cells: int, **domain_options: Any) -> Any:
    """Return a controller for a pulse in two media. Setting it up makes no large temporary."""
    from clawpack import riemann

    kind, settings = CASES[case]
    solver = getattr(pyclaw, kind)(riemann.vc_acoustics_3D)
    for name, value in settings.items():
        setattr(solver, name, value)
    solver.all_bcs = pyclaw.BC.periodic
    solver.aux_bc_lower = solver.aux_bc_upper = [pyclaw.BC.periodic] * 3
    solver.dt = solver.dt_initial = 0.2 / cells

    dimensions = [pyclaw.Dimension(-1.0, 1.0, cells, name=name) for name in "xyz"]
    domain = pyclaw.Domain(dimensions, **domain_options)
    state = pyclaw.State(domain, 4, 2)
    x, y, z = state.grid.centers
    state.aux[...] = np.where(x < 0, 1.0, 2.0)[:, None, None]
    for layer, height in enumerate(z):
        state.q[0, :, :, layer] = np.exp(-4 * (x[:, None] ** 2 + y**2 + height**2))
    state.q[1:] = 0

    claw = pyclaw.Controller()
    claw.solver, claw.solution = solver, pyclaw.Solution(state, domain)
    claw.output_format, claw.verbosity = None, 0
    return claw
