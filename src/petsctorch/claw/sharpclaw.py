"""The SharpClaw solvers. PyClaw's own `step` and time loop drive them."""

import importlib
import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from clawpack import pyclaw
from clawpack.pyclaw.sharpclaw import solver as serial

from petsctorch.claw import common_block, compiled, kernel_choice, workspace
from petsctorch.claw.fortran_kernels import SharpClawChange
from petsctorch.claw.riemann.contract import RiemannSolver
from petsctorch.claw.solver import Solver
from petsctorch.claw.ssp104 import take_ten_stages
from petsctorch.claw.state import State, interior, stored

if TYPE_CHECKING:
    from torch import Tensor

    from petsctorch.claw.sweeps import SharpClaw
    from petsctorch.claw.torch_kernels import TorchKernels


class SharpClawSolver(Solver, serial.SharpClawSolver):
    """What the SharpClaw solvers share: PyClaw's arithmetic, with fewer arrays alive."""

    dq_dt: Any
    fmod: Any
    rp: Any
    _copies_of_q = 10
    _workspace: workspace.Workspace | None = None
    _parked: Sequence[tuple[ModuleType, compiled.Variables]] = ()
    # What the Fortran is told once, at set-up, and why the torch kernels cannot follow it.
    _settings: dict[str, Any] | None = None
    _unmatched: str | None = None
    # On a device, the largest Courant number of the stages that nobody has yet waited for.
    _pending: "Tensor | None" = None
    # And the next step's first stage, with its Courant number.
    _ahead: "tuple[Tensor, float] | None" = None
    _end_time: float | None = None

    def _allocate_registers(self, solution: Any) -> None:
        super()._allocate_registers(solution)
        if self.time_integrator == "RK":
            self._registers.pop()  # PyClaw makes one more than the method has stages.

    def setup(self, solution: Any) -> None:
        """Prepare for a solution as PyClaw does, also while another solver is alive."""
        if kernel_choice.plain_language(self) == "Fortran":
            name = f"clawpack.pyclaw.sharpclaw.sharpclaw{self.num_dim}"
            self.fmod, self._workspace = self.fmod or importlib.import_module(name), None
            _evict(self.fmod)
        super().setup(solution)

    def _prepare_fortran(self, state: State) -> None:
        _evict(self.fmod)
        state.set_cparam(self.rp)
        fmod = self.fmod
        self._set_fortran_parameters(state, fmod.clawparams, fmod.workspace, fmod.reconstruct)

    def _set_fortran_parameters(self, state: State, *blocks: Any) -> None:
        self._note_settings(state)
        if self._owes_fortran:
            return
        self.fmod.clawparams.dealloc_clawparams()
        super()._set_fortran_parameters(state, *blocks)
        self._workspace = workspace.Workspace(
            max(state.grid.num_cells) + 2 * self.num_ghost,
            self.num_ghost,
            self.num_waves,
            self.lim_type,
            self.char_decomp,
            state.q[(slice(None), *(0,) * self.num_dim)].copy(),
        )
        self._workspace.take_over(self.fmod)
        _tenants[self.fmod.__file__] = self

    def _note_settings(self, state: State) -> None:
        self._settings = {
            "lim_type": self.lim_type,
            "fwave": bool(self.fwave),
            "num_ghost": self.num_ghost,
            "index_capa": state.index_capa,
        }
        matched = {"char_decomp": 0, "tfluct_solver": False}
        matched |= {"weno_order": 5} if self.lim_type == 2 else {}
        others = (name for name, value in matched.items() if getattr(self, name) != value)
        self._unmatched = next((f"solver.{n} is {getattr(self, n)}" for n in others), None)

    def _torch_method(self) -> "SharpClaw":
        from petsctorch.claw.sweeps import SharpClaw

        method = SharpClaw(**self._settings or {})
        is_own = isinstance(self.rp, RiemannSolver)
        return method._replace(fwave=self._has_fwaves) if is_own else method

    def _obstacle_in_settings(self, state: State) -> str | None:
        if self._unmatched:
            return self._unmatched
        method = self._torch_method()
        if method.index_capa >= 0 and not isinstance(self.rp, RiemannSolver):
            return "SharpClaw's Fortran takes a cell's capacity from another cell"
        return method.obstacle(self.num_dim) or super()._obstacle_in_settings(state)

    def _needs_numpy(self) -> list[str]:
        is_multistep = "LMM" in self.time_integrator
        return super()._needs_numpy() + [f"the method {self.time_integrator}"] * is_multistep

    def _apply_bcs(self, state: State) -> None:
        """Also take the Fortran back from any other solver, since each stage begins here."""
        if self._torch is None and self._workspace and not self._workspace.is_in(self.fmod):
            _evict(self.fmod)
            for module, variables in self._parked:
                compiled.restore(module, variables)
            common_block.look_at(self.rp)
            self._workspace.allocate_in(self.fmod)
            _tenants[self.fmod.__file__] = self
        super()._apply_bcs(state)

    def step(self, solution: Any, take_one_step: bool, tstart: float, tend: float | None) -> Any:
        """Advance by one Runge-Kutta or multistep step. Collective."""
        if self.accept_step:
            self.dq_dt = None  # Freed before its successor is made, not after.
        else:
            self._ahead = None
        if isinstance(self.rp, RiemannSolver):  # PyClaw copies it only at set-up.
            for register in self._registers:
                register.problem_data = dict(solution.state.problem_data)
        self._pending, self._end_time = None, tend
        result = super().step(solution, take_one_step, tstart, tend)
        self._wait_for_step(solution.state)
        return result

    def _wait_for_step(self, state: State) -> None:
        # A split source would change q before the next step.
        if self._pending is None or self.implicit_source is not None:
            is_followed = False
        elif self._end_time is None:
            is_followed = not self._ends_with_output
        else:
            is_followed = state.t + self.dt < self._end_time
        if is_followed:
            self._wait_and_look_ahead(state)
        else:
            self._wait(stored(state, "q"))

    def _wait_and_look_ahead(self, state: State) -> None:
        """PyClaw takes a step's length from its first stage. Given now, that needs no wait."""
        from petsctorch.claw.torch_kernels import read_together

        assert self._torch is not None and self._pending is not None
        self._apply_bcs(state)
        change, first = self._torch.change(self, state, self._torch_method())
        numbers, self._pending = [self._pending, first], None
        (number, ahead), self._stepped_finite = read_together(numbers, stored(state, "q"))
        self._ahead = change, ahead
        self.cfl.update_global_max(number)

    def _leave_device(self) -> None:
        self._ahead = None
        super()._leave_device()

    def get_dt(self, *arguments: Any) -> None:
        if not self._dt_is_chosen:
            self._wait(None)
        super().get_dt(*arguments)

    def accept_reject_step(self, state: State) -> bool:
        self._wait_for_step(state)
        return super().accept_reject_step(state)

    def _wait(self, q: Any) -> None:
        """Take in the Courant numbers of the stages that the device has been given."""
        if self._pending is not None:
            pending, self._pending = self._pending, None
            self._conclude(pending, q)

    def _change_in_torch(self, kernels: "TorchKernels", state: State) -> Any:
        if self._ahead is not None:
            (change, first), self._ahead = self._ahead, None
            self.cfl.update_global_max(first)
            return change
        self._apply_bcs(state)
        change, number = kernels.change(self, state, self._torch_method())
        self._pending = number if self._pending is None else number.maximum(self._pending)
        if self._residence is None:
            self._wait(None)
        return change

    @property
    def _is_wave_limited(self) -> bool:
        return (self.kernel_language, self.lim_type, self.char_decomp) == ("Fortran", 1, 1)

    def dq_hyperbolic(self, state: State) -> np.ndarray:
        """Return dt times the rate of change of the homogeneous system. Collective."""
        if kernels := self._torch_kernels(state):
            return self._change_in_torch(kernels, state)
        if self.kernel_language == "Python" and not state.grid.on_lower_boundary[0]:
            return self._python_change_above_seam(state)
        seams = [int(not at_end) for at_end in state.grid.on_upper_boundary]
        workers = self._workers()
        if not (workers or (self._is_wave_limited and any(seams))):
            return super().dq_hyperbolic(state)
        self._apply_bcs(state)
        assert self._workspace is not None
        total = self.tfluct if self.tfluct_solver else None
        kernel = SharpClawChange(self.fmod, self.rp, total, self._workspace, state.t, self.dt)
        if workers:
            change, courant_number = workers.run(kernel, self.qbc, self.auxbc)
        else:
            # This reconstruction stops one interface short of the upper end. So where that end is
            # a seam between ranks, the Fortran gets one more cell, whose own result is dropped.
            padding = [(0, 0), *((0, seam) for seam in seams)]
            q, aux = (np.pad(array, padding, mode="edge") for array in (self.qbc, self.auxbc))
            change, courant_number = kernel.run(q, aux)
        self.cfl.update_global_max(courant_number)
        ghost = self.num_ghost
        return change[(slice(None), *(slice(ghost, ghost + n) for n in state.grid.num_cells))]

    def _python_change_above_seam(self, state: State) -> np.ndarray:
        # PyClaw's Courant number takes in an interface among the lower ghosts, which no
        # reconstruction reaches. At a seam that is the neighbour's to count, with its true speed.
        riemann = self.rp

        def without_ghosts_speeds(*arguments: Any) -> tuple[np.ndarray, ...]:
            waves, speeds, *fluctuations = riemann(*arguments)
            speeds = np.array(speeds)
            speeds[:, : self.num_ghost - 1] = 0
            return waves, speeds, *fluctuations

        self.rp = without_ghosts_speeds
        try:
            return super().dq_hyperbolic(state)
        finally:
            self.rp = riemann

    def ssp104(self, state: State) -> None:
        """Take Ketcheson's ten-stage step, rounding as PyClaw does, with no large temporary."""
        if self.time_integrator != "SSP104":  # The start of a multistep method has no register.
            super().ssp104(state)
        elif self._is_undisturbed:  # Then the stages can live where the kernel reads them.
            stage = self._registers[0]
            own, stage.q = stage.q, interior(self.qbc, self.num_ghost)
            try:
                take_ten_stages(self, state, stage)
            finally:
                stage.q = own
        else:
            take_ten_stages(self, state, self._registers[0])

    def __del__(self) -> None:
        # PyClaw would free the Fortran's workspace, whichever solver has it.
        fmod = getattr(self, "fmod", None)
        if self._workspace is not None and fmod is not None and self._workspace.is_in(fmod):
            workspace.free(fmod)
            fmod.clawparams.dealloc_clawparams()


# By the file of each Fortran module, the solver whose arrays and settings it has.
_tenants: weakref.WeakValueDictionary[str, SharpClawSolver] = weakref.WeakValueDictionary()


def _evict(fmod: Any) -> None:
    """Free the Fortran for another solver. Its tenant keeps the settings, `cparam` included."""
    if (tenant := _tenants.pop(fmod.__file__, None)) is not None:
        modules = filter(compiled.is_compiled, (fmod, tenant.rp, tenant.tfluct))
        tenant._parked = [(module, compiled.variables_of(module)) for module in modules]
    workspace.free(fmod)


class SharpClawSolver1D(SharpClawSolver, pyclaw.SharpClawSolver1D):
    """PyClaw's SharpClaw solver in 1D, in parallel."""


class SharpClawSolver2D(SharpClawSolver, pyclaw.SharpClawSolver2D):
    """PyClaw's SharpClaw solver in 2D, in parallel."""


class SharpClawSolver3D(SharpClawSolver, pyclaw.SharpClawSolver3D):
    """PyClaw's SharpClaw solver in 3D, in parallel."""
