"""The SharpClaw solvers. PyClaw's own `step` and time loop drive them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from clawpack import pyclaw
from clawpack.pyclaw.sharpclaw import solver as serial

from petsctorch.claw.solver import Solver
from petsctorch.claw.state import State

# Small enough for a formula's temporaries to stay in the cache.
_BLOCK_VALUES = 1 << 14


class SharpClawSolver(Solver, serial.SharpClawSolver):
    """What the SharpClaw solvers share: PyClaw's arithmetic, with fewer arrays alive."""

    dq_dt: Any

    def _allocate_registers(self, solution: Any) -> None:
        super()._allocate_registers(solution)
        if self.time_integrator == "RK":
            self._registers.pop()  # PyClaw makes one more than the method has stages.

    def _set_fortran_parameters(
        self, state: State, clawparams: Any, workspace: Any, reconstruct: Any
    ) -> None:
        super()._set_fortran_parameters(state, clawparams, workspace, reconstruct)
        # No reconstruction reaches the outermost ghosts. Their values are never used, but a
        # Riemann solver that checks them, as euler_3D does, would stop on what the heap held.
        first_cell = state.q[(slice(None), *(0,) * self.num_dim)]
        workspace.ql[...] = workspace.qr[...] = first_cell[:, np.newaxis]

    def step(self, solution: Any, take_one_step: bool, tstart: float, tend: float | None) -> Any:
        """Advance by one Runge-Kutta or multistep step. Collective."""
        if self.accept_step:
            self.dq_dt = None  # Freed before its successor is made, not after.
        return super().step(solution, take_one_step, tstart, tend)

    def dq_hyperbolic(self, state: State) -> np.ndarray:
        """Return dt times the rate of change of the homogeneous system. Collective."""
        seams = [int(not at_end) for at_end in state.grid.on_upper_boundary]
        is_wave_limited = (self.kernel_language, self.lim_type, self.char_decomp) == (
            "Fortran",
            1,
            1,
        )
        if not (is_wave_limited and any(seams)):
            return super().dq_hyperbolic(state)
        # This reconstruction stops one interface short of the upper end. So where that end is a
        # seam between ranks, the Fortran gets one more cell, whose own result is dropped.
        self._apply_bcs(state)
        padding = [(0, 0), *((0, seam) for seam in seams)]
        q, aux = (np.pad(array, padding, mode="edge") for array in (self.qbc, self.auxbc))
        cells, ghost, dim = np.add(state.grid.num_cells, seams), self.num_ghost, self.num_dim
        sizes = (1, cells[0], ghost, cells[0]) if dim == 1 else (ghost, max(cells), *cells)
        riemann = getattr(self.rp, "rp1" if dim == 1 else f"rpn{dim}")._cpointer
        total = (
            getattr(self.tfluct, f"tfluct{dim}")._cpointer if self.tfluct_solver else self.tfluct
        )
        flux = getattr(self.fmod, f"flux{dim}")
        change, courant_number = flux(q, aux, self.dt, state.t, *sizes, riemann, total)
        self.cfl.update_global_max(courant_number)
        return change[(slice(None), *(slice(ghost, ghost + n) for n in state.grid.num_cells))]

    def ssp104(self, state: State) -> None:
        """Take Ketcheson's ten-stage step, rounding as PyClaw does, with no large temporary."""
        if self.time_integrator != "SSP104":  # The start of a multistep method has no register.
            super().ssp104(state)
            return
        stage, dt = self._registers[0], self.dt

        def slope() -> np.ndarray:
            if self.call_before_step_each_stage:
                self.before_step(self, stage)
            return self.dq(stage)

        def take_four_stages() -> None:
            for _ in range(4):
                change = slope()
                _evaluate(stage.q, lambda q, dq: q + dq / 6.0, stage.q, change)
                del change
                stage.t += dt / 6.0

        _evaluate(stage.q, lambda q, rate: q + dt * rate / 6.0, state.q, self.dq_dt)
        stage.t = state.t + dt / 6.0
        take_four_stages()
        # A new array, as in PyClaw: a script may have kept the old one as a record.
        state.q = _evaluate(
            np.empty(state.q.shape, order="F"), lambda q, s: q / 25.0 + 0.36 * s, state.q, stage.q
        )
        _evaluate(stage.q, lambda q, s: 15.0 * q - 5.0 * s, state.q, stage.q)
        stage.t = state.t + dt / 3.0
        take_four_stages()
        last = slope()
        state.q = _evaluate(
            state.q, lambda q, s, dq: q + (0.6 * s + 0.1 * dq), state.q, stage.q, last
        )

    def __del__(self) -> None:
        # PyClaw frees its Fortran workspace here, and fails if the solver was never set up.
        if getattr(self, "fmod", None) is not None and self._registers is not None:
            super().__del__()


def _evaluate(
    result: np.ndarray, formula: Callable[..., np.ndarray], *operands: np.ndarray
) -> np.ndarray:
    """Store a pointwise formula in `result`, which may be an operand, a block at a time."""
    layers = max(1, _BLOCK_VALUES * result.shape[-1] // result.size)
    for start in range(0, result.shape[-1], layers):
        block = (..., slice(start, start + layers))
        result[block] = formula(*[operand[block] for operand in operands])
    return result


class SharpClawSolver1D(SharpClawSolver, pyclaw.SharpClawSolver1D):
    """PyClaw's SharpClaw solver in 1D, in parallel."""


class SharpClawSolver2D(SharpClawSolver, pyclaw.SharpClawSolver2D):
    """PyClaw's SharpClaw solver in 2D, in parallel."""


class SharpClawSolver3D(SharpClawSolver, pyclaw.SharpClawSolver3D):
    """PyClaw's SharpClaw solver in 3D, in parallel."""
