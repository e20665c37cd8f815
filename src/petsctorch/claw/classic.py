"""The classic solvers. PyClaw's own `step` and time loop drive them."""

from dataclasses import replace
from typing import Any

from clawpack import pyclaw
from clawpack.pyclaw.classic import solver as serial

from petsctorch.claw import ghosts
from petsctorch.claw.division import Division
from petsctorch.claw.fortran_kernels import ClassicStep
from petsctorch.claw.solver import Solver
from petsctorch.claw.state import State, interior


class ClawSolver(Solver, serial.ClawSolver):
    """The base of the classic solvers."""

    def _kernel(self, state: State) -> ClassicStep:
        settings = (state.grid.delta, self.dt, self._method, self._mthlim, self.fwave)
        return ClassicStep(self.fmod, self.rp, self.num_ghost, *settings)

    def _step_with(self, workers: Division, state: State) -> None:
        self._apply_bcs(state)
        self.qbc, courant_number = workers.run(self._kernel(state), self.qbc, self.auxbc)
        self.cfl.update_global_max(courant_number)
        # A pass over the whole q would keep all ranks waiting, and each has just checked its slab.
        is_last = (
            not (self.step_source or self.implicit_source) and type(self).__module__ == __name__
        )
        self._stepped_finite = is_last and workers.found_finite
        self._read_back(state)

    def _read_back(self, state: State) -> None:
        state.set_q_from_qbc(self.num_ghost, self.qbc)
        if state.num_aux:
            state.set_aux_from_auxbc(self.num_ghost, self.auxbc)


class ClawSolver1D(ClawSolver, pyclaw.ClawSolver1D):
    """PyClaw's classic solver in 1D, in parallel."""

    def step_hyperbolic(self, solution: Any) -> None:
        """Advance the homogeneous system by `dt`. Collective."""
        if workers := self._workers():
            self._step_with(workers, solution.states[0])
        else:
            super().step_hyperbolic(solution)


class _SweepingSolver(ClawSolver):
    """What the classic solvers in 2D and 3D share."""

    def evolve_to_time(self, solution: Any, tend: float | None = None) -> dict[str, float]:
        """Advance to `tend`, or by one step, and return the solver's status. Collective."""
        if not self._is_set_up:
            self.setup(solution)
        # Before the first sweep, a callback may still write through a view that the script took.
        if self.before_step is None and (self.step_source is None or self.source_split != 2):
            self._move_into_ghosted(solution.state)
        return super().evolve_to_time(solution, tend)

    def _move_into_ghosted(self, state: State) -> None:
        """Make q and aux views of `qbc` and `auxbc`, which frees the arrays that they were.

        PyClaw does so too, but only at the end of a step, when its memory has already peaked.
        """
        interior(self.qbc, self.num_ghost)[...] = state.q
        if state.num_aux:
            interior(self.auxbc, self.num_ghost)[...] = state.aux
        self._read_back(state)

    def _kernel(self, state: State) -> ClassicStep:
        return replace(
            super()._kernel(state),
            is_split=bool(self.dimensional_split),
            has_transverse_waves=self.transverse_waves != 0,
            work_shapes=tuple(a.shape for a in (self.aux1, self.aux2, self.aux3, self.work)),
        )

    def step_hyperbolic(self, solution: Any) -> None:
        """Advance the homogeneous system by `dt`. Collective."""
        state = solution.states[0]
        self._move_into_ghosted(state)
        if workers := self._workers():
            self._step_with(workers, state)
        elif self.dimensional_split and self.kernel_language == "Fortran":
            self._sweep_own_cells(state)
        else:
            super().step_hyperbolic(solution)

    def _sweep_own_cells(self, state: State) -> None:
        self._apply_bcs(state)
        kernel, courant_numbers = self._kernel(state), []
        for axis in range(self.num_dim):
            if axis:
                # A sweep leaves ghosts behind the cells they mirror: those at its ends, and in 3D
                # the outer layer beside it. The next sweep would make that an error at each seam.
                ghosts.exchange(state.patch.partition, self.qbc, self.num_ghost, (axis - 1, axis))
            self.qbc, courant_number = kernel.sweep(self.qbc, self.auxbc, axis)
            courant_numbers.append(courant_number)
        self.cfl.update_global_max(max(courant_numbers))
        self._read_back(state)


class ClawSolver2D(_SweepingSolver, pyclaw.ClawSolver2D):
    """PyClaw's classic solver in 2D, in parallel."""


class ClawSolver3D(_SweepingSolver, pyclaw.ClawSolver3D):
    """PyClaw's classic solver in 3D, in parallel."""
