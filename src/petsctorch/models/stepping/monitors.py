"""Show PETSc's monitors and viewers the user's own time and state, on the user's grid."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence

from petsc4py import PETSc

from petsctorch.grid.field import Field
from petsctorch.models.mesh import Mesh
from petsctorch.runtime import libpetsc

_READERS = ("ts_monitor", "ts_view_solution", "ts_save_trajectory")
# These write or draw a Vec, which has a shape only if it comes from a DMDA.
_GRID_READERS = ("ts_monitor_solution", "ts_monitor_draw_solution", "ts_view_solution")


class Monitors:
    """Does what `TSSolve` does between steps. Collective."""

    def __init__(self, ts: PETSc.TS, shown: PETSc.Vec | None) -> None:
        self._ts, self._shown = ts, shown
        # Each gets the time, the state, and whether that is the last.
        self.watchers: list[Callable[[float, Field, bool], None]] = []

    def show(self, step: int, time: float, step_size: float, state: Field, reason: int) -> None:
        """`reason` is not 0 for the last state."""
        for watcher in self.watchers:
            watcher(time, state, bool(reason))
        ts = self._ts
        ts.setConvergedReason(reason)
        if step == 0:
            ts.viewFromOptions("-ts_view_pre")
        if self._shown is not None:
            ts.setTimeStep(step_size)
            ts.monitor(step, time, state.to_vec(self._shown))
            self._save_trajectory(step, time)
        if reason:
            ts.viewFromOptions("-ts_view")
            if self._shown is not None:
                self._shown.viewFromOptions("-ts_view_solution", ts)

    def _save_trajectory(self, step: int, time: float) -> None:
        trajectory = ctypes.c_void_p()
        libpetsc.call("TSGetTrajectory", self._ts, ctypes.byref(trajectory))
        if trajectory:
            self._ts.setUp()
            libpetsc.call("TSTrajectorySetUp", trajectory, self._ts)
            when = libpetsc.PetscInt(step), ctypes.c_double(time)
            libpetsc.call("TSTrajectorySet", trajectory, self._ts, *when, self._shown)


@contextlib.contextmanager
def monitors(ts: PETSc.TS, mesh: Mesh, state: Field, species: Sequence[str]) -> Iterator[Monitors]:
    """Yield the monitors of `ts`, with a Vec for them only if an option reads one. Collective."""
    options = PETSc.Options(ts.getOptionsPrefix()).getAll()
    with contextlib.ExitStack() as stack:
        shown = None
        if any(name.startswith(_GRID_READERS) for name in options):
            dmda = stack.enter_context(state.lease_dmda())
            axes = zip(
                mesh.first_point, mesh.spacing, mesh.grid.sizes, mesh.grid.periodic, strict=True
            )
            # PETSc puts no point at the upper end of a periodic axis.
            ends = [(first, first + h * max(n - 1 + wraps, 1)) for first, h, n, wraps in axes]
            dmda.setUniformCoordinates(*(end for pair in ends for end in pair))
            if any(edges is not None for edges in mesh.edges):
                dmda.getCoordinates().setArray(mesh.points().numpy().ravel())
            for index, name in enumerate(species):
                dmda.setFieldName(index, name)
            shown = dmda.createGlobalVec()
        elif any(name.startswith(_READERS) for name in options):
            shown = state.to_vec()
        if shown is not None:
            shown.setName("state")
            stack.callback(shown.destroy)
        yield Monitors(ts, shown)
