"""The classic solvers. PyClaw's own `step` and time loop drive them."""

from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from clawpack import pyclaw
from clawpack.pyclaw.classic import solver as serial

from petsctorch.claw import ghosts, kernel_choice
from petsctorch.claw.division import Division
from petsctorch.claw.fortran_kernels import ClassicStep
from petsctorch.claw.solver import Solver
from petsctorch.claw.state import State, interior, stored

if TYPE_CHECKING:
    from petsctorch.claw.sweeps import Classic
    from petsctorch.claw.torch_kernels import TorchKernels


class ClawSolver(Solver, serial.ClawSolver):
    """The base of the classic solvers."""

    @property
    def _is_split(self) -> bool:
        return self.num_dim > 1 and bool(self.dimensional_split)

    def _allocate_workspace(self, solution: Any) -> None:
        if not self._owes_fortran:
            super()._allocate_workspace(solution)

    def _prepare_fortran(self, state: State) -> None:
        self._allocate_workspace(SimpleNamespace(state=state, states=[state]))

    def _torch_method(self) -> "Classic":
        """Return the settings as the Fortran would get them: most are those of the set-up."""
        from petsctorch.claw.sweeps import Classic

        _, order, transverse_waves, _, _, capacity, _ = self._method.tolist()
        return Classic(
            order=order,
            limiters=tuple(np.ravel(self._mthlim).tolist()),
            transverse_waves=0 if self._is_split else max(transverse_waves, 0),
            fwave=self._has_fwaves,
            num_ghost=self.num_ghost,
            index_capa=capacity - 1,
        )

    def _obstacle_in_settings(self, state: State) -> str | None:
        method, twin = self._torch_method(), kernel_choice.twin_of(self.rp)
        if len(method.limiters) != self.num_waves:
            return f"solver.limiters is {self.limiters!r}, and no number or list"
        if method.transverse_waves and twin is not None and twin.transverse_fault:
            name = kernel_choice.name_of(self.rp)
            return f"the transverse solver of {name} {twin.transverse_fault}"
        return method.obstacle(self.num_dim) or super()._obstacle_in_settings(state)

    def _step_in_torch(self, kernels: "TorchKernels", state: State) -> None:
        self._apply_bcs(state)
        courant_number = kernels.step(self, state, self._torch_method(), is_split=self._is_split)
        self._conclude(courant_number, self.qbc)
        self._read_back(state)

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

    def _move_into_ghosted(self, state: State) -> None:
        """Make q and aux views of `qbc` and `auxbc`, which frees the arrays that they were.

        PyClaw does so too, but only at the end of a step, when its memory has already peaked.
        """
        interior(self.qbc, self.num_ghost)[...] = stored(state, "q")
        if state.num_aux:
            interior(self.auxbc, self.num_ghost)[...] = stored(state, "aux")
        self._read_back(state)

    _settle_on_host = _move_into_ghosted

    def _read_back(self, state: State) -> None:
        state.set_q_from_qbc(self.num_ghost, self.qbc)
        if state.num_aux:
            state.set_aux_from_auxbc(self.num_ghost, self.auxbc)


class ClawSolver1D(ClawSolver, pyclaw.ClawSolver1D):
    """PyClaw's classic solver in 1D, in parallel."""

    def step_hyperbolic(self, solution: Any) -> None:
        """Advance the homogeneous system by `dt`. Collective."""
        state = solution.states[0]
        if kernels := self._torch_kernels(state):
            self._step_in_torch(kernels, state)
        elif workers := self._workers():
            self._step_with(workers, state)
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
        if kernels := self._torch_kernels(state):
            self._step_in_torch(kernels, state)
        elif workers := self._workers():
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
                ghosts.exchange_between_sweeps(
                    state.patch.partition, self.qbc, self.num_ghost, axis
                )
            self.qbc, courant_number = kernel.sweep(self.qbc, self.auxbc, axis)
            courant_numbers.append(courant_number)
        self.cfl.update_global_max(max(courant_numbers))
        self._read_back(state)


class ClawSolver2D(_SweepingSolver, pyclaw.ClawSolver2D):
    """PyClaw's classic solver in 2D, in parallel."""


class ClawSolver3D(_SweepingSolver, pyclaw.ClawSolver3D):
    """PyClaw's classic solver in 3D, in parallel."""
