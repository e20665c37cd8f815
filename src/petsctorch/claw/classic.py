"""The classic solvers. PyClaw's own `step` and time loop drive them."""

from typing import Any

from clawpack import pyclaw
from clawpack.pyclaw.classic import solver as serial

from petsctorch.claw import ghosts
from petsctorch.claw.solver import Solver
from petsctorch.claw.state import State, interior


class ClawSolver(Solver, serial.ClawSolver):
    """The base of the classic solvers."""


class ClawSolver1D(ClawSolver, pyclaw.ClawSolver1D):
    """PyClaw's classic solver in 1D, in parallel."""


class _SweepingSolver(ClawSolver):
    """What the classic solvers in 2D and 3D share."""

    def evolve_to_time(self, solution: Any, tend: float | None = None) -> dict[str, float]:
        """Advance to `tend`, or by one step, and return the solver's status. Collective."""
        if not self._is_set_up:
            self.setup(solution)
        # On the first step, `before_step` may still write through a view that the script took.
        if self.before_step is None:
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

    def _read_back(self, state: State) -> None:
        state.set_q_from_qbc(self.num_ghost, self.qbc)
        if state.num_aux:
            state.set_aux_from_auxbc(self.num_ghost, self.auxbc)

    def step_hyperbolic(self, solution: Any) -> None:
        """Advance the homogeneous system by `dt`. Collective."""
        state = solution.states[0]
        self._move_into_ghosted(state)
        if not self.dimensional_split or self.kernel_language != "Fortran":
            super().step_hyperbolic(solution)
            return
        self._apply_bcs(state)
        courant_numbers = []
        for axis in range(self.num_dim):
            if axis:
                # A sweep leaves ghosts behind the cells they mirror: those at its ends, and in 3D
                # the outer layer beside it. The next sweep would make that an error at each seam.
                ghosts.exchange(state.patch.partition, self.qbc, self.num_ghost, (axis - 1, axis))
            courant_numbers.append(self._sweep(state.grid, axis))
        self.cfl.update_global_max(max(courant_numbers))
        self._read_back(state)

    def _sweep(self, grid: Any, axis: int) -> float:
        """Update `qbc` along one axis and return this rank's Courant number."""
        sweep = getattr(self.fmod, f"step{self.num_dim}ds")
        normal_solver = getattr(self.rp, f"rpn{self.num_dim}")._cpointer
        self.qbc, courant_number = sweep(
            max(grid.num_cells),
            self.num_ghost,
            *grid.num_cells,
            # Old and new values can be one array: each line is read before it is written.
            self.qbc,
            self.qbc,
            self.auxbc,
            *grid.delta,
            self.dt,
            self._method,
            self._mthlim,
            self.aux1,
            self.aux2,
            self.aux3,
            self.work,
            axis + 1,
            self.fwave,
            # The transverse solvers are never called, but Fortran wants an address for each.
            *[normal_solver] * self.num_dim,
        )
        return courant_number


class ClawSolver2D(_SweepingSolver, pyclaw.ClawSolver2D):
    """PyClaw's classic solver in 2D, in parallel."""


class ClawSolver3D(_SweepingSolver, pyclaw.ClawSolver3D):
    """PyClaw's classic solver in 3D, in parallel."""
