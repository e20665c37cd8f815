"""The part of a solver that moves it between Clawpack's Fortran, torch kernels and a device."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from clawpack.pyclaw import solver as serial

from petsctorch.claw import check, common_block, kernel_choice
from petsctorch.claw.division import callbacks_of
from petsctorch.claw.riemann.contract import RiemannSolver
from petsctorch.claw.state import State

if TYPE_CHECKING:
    from petsctorch.claw.residence import Residence
    from petsctorch.claw.torch_kernels import TorchKernels


class Switching(serial.Solver):
    """Chooses the kernels at set-up, and again whenever the script changes what decides that.

    Attributes:
        kernel_language: "Torch" asks for the torch kernels. If they cannot compute what the
            Fortran would, a line says why, and it becomes "Fortran" or "Python".
        device: "cuda" asks for them on this rank's GPU.
    """

    kernel_language: str
    rp: Any
    fwave: Any
    num_eqn: Any
    num_waves: Any
    device: Any = "cpu"
    _torch: "TorchKernels | None" = None
    _chosen_for: tuple[Any, ...] = ()
    # Whether set-up has left out the Fortran's work arrays.
    _owes_fortran = False
    _residence: "Residence | None" = None
    # A controller that counts steps between its outputs calls `evolve_to_time` for each.
    _calls_per_output, _calls = 1, 0

    def __init__(self, riemann_solver: Any, claw_package: str | None) -> None:
        super().__init__(riemann_solver, claw_package)
        self.device = kernel_choice.defaults.device
        if isinstance(riemann_solver, RiemannSolver):
            # PyClaw has looked up the sizes of its own solver of that name.
            self.num_eqn = self.num_waves = None
            self.kernel_language, self.fwave = "Torch", riemann_solver.fwave

    def setup(self, solution: Any) -> None:
        state, language = solution.state, self.kernel_language
        self._torch, self._chosen_for = None, ()
        if isinstance(self.rp, RiemannSolver):
            self._take_sizes(state)
        elif language == "Torch" and callable(self.rp) and self.num_waves is None:
            name = kernel_choice.name_of(self.rp)
            raise TypeError(f"a Riemann solver in torch must be RiemannSolver({name}), not {name}")
        if kernel_choice.is_asked_for(self):
            self.kernel_language = kernel_choice.plain_language(self)
            self._owes_fortran = self.kernel_language == "Fortran"
        else:
            self._owes_fortran = False
        try:
            super().setup(solution)
        finally:
            self.kernel_language = language
        common_block.look_at(self.rp)
        self._torch_kernels(state)

    def _take_sizes(self, state: State) -> None:
        from petsctorch.claw.torch_kernels import count_waves

        count = count_waves(self.rp, state)
        if self.num_waves not in (None, count):
            raise ValueError(
                f"solver.num_waves is {self.num_waves}, but {self.rp.__name__} gives {count} waves"
            )
        self.num_eqn, self.num_waves = state.num_eqn, count
        self.fwave = self._has_fwaves

    @property
    def _has_fwaves(self) -> bool:
        if not isinstance(self.rp, RiemannSolver):
            return bool(self.fwave)
        if self.fwave and not self.rp.fwave:
            raise ValueError(
                f"solver.fwave is True, but {self.rp!r} gives jumps in q; if its waves are jumps "
                "in the flux, make it with RiemannSolver(..., fwave=True)"
            )
        return self.rp.fwave

    def _torch_kernels(self, state: State) -> "TorchKernels | None":
        """Return the torch kernels if the next step is theirs, or else have the Fortran ready."""
        if self._deciders != self._chosen_for:
            self._torch = None
            if kernel_choice.is_asked_for(self):
                self._choose(state)
            self._chosen_for = self._deciders
        if self._torch is not None and (obstacle := self._obstacle_in_settings(state)):
            self._give_up(state, obstacle)
        if self._torch is None and self._owes_fortran:
            self._owes_fortran = False
            self._prepare_fortran(state)
        return self._torch

    @property
    def _deciders(self) -> tuple[Any, ...]:
        return self.rp, self.fmod, self.kernel_language, self.device

    def _choose(self, state: State) -> None:
        if obstacle := kernel_choice.obstacle(self, state) or self._obstacle_in_settings(state):
            self._give_up(state, obstacle)
        else:
            from petsctorch.claw.torch_kernels import TorchKernels

            self._torch = TorchKernels(self, state)

    def _give_up(self, state: State, obstacle: str) -> None:
        if isinstance(self.rp, RiemannSolver):
            raise ValueError(f"{self.rp.__name__} cannot run on the torch kernels: {obstacle}")
        self._torch, self.kernel_language = None, kernel_choice.plain_language(self)
        finding = f"using the {self.kernel_language} kernels, on the CPU, since {obstacle}"
        kernel_choice.say_once(state, finding)

    def _obstacle_in_settings(self, state: State) -> str | None:
        """Return why the sweeps would not compute what the Fortran does with these settings."""
        arrays = (array for array in (self.qbc, self.auxbc) if isinstance(array, np.ndarray))
        if not all(array.flags.f_contiguous and array.dtype == float for array in arrays):
            return "solver.qbc or auxbc is not float64 in Fortran order"
        return None

    def _prepare_fortran(self, state: State) -> None:
        """Do what set-up has left out."""

    def _needs_numpy(self) -> list[str]:
        """Name the parts of a step that keep the state on the host."""
        own = [f"the script's {name}" for name in kernel_choice.overridden(self)]
        return [part for part in callbacks_of(self) if part != "implicit_source"] + own

    @contextlib.contextmanager
    def _on_device(self, state: State) -> Iterator[None]:
        """Have the state on the solver's device, if it has one, and back by the next output."""
        if self._residence is None and self._may_stay_on_device(state):
            from petsctorch.claw.residence import Residence

            assert self._torch is not None
            self._residence = Residence(self, state, self._torch.device)
        self._calls += 1
        stays = False
        try:
            yield
            stays = not self._ends_with_output
        finally:
            if not stays:
                self._leave_device()

    @property
    def _ends_with_output(self) -> bool:
        return self._calls % self._calls_per_output == 0

    def _leave_device(self) -> None:
        if self._residence is not None:
            residence, self._residence = self._residence, None
            self._settle_on_host(residence.leave())

    def _may_stay_on_device(self, state: State) -> bool:
        kernels = self._torch
        if kernels is None or not kernels.is_elsewhere:
            return False
        if parts := self._needs_numpy():
            finding = f"q and aux are copied to {kernels.device} and back in every step, for"
            kernel_choice.say_once(state, f"{finding} {' and '.join(parts)}", as_warning=True)
        elif state.grid.gauges:
            finding = f"the gauges' cells are copied from {kernels.device} in every step"
            kernel_choice.say_once(state, finding, as_warning=True)
        return not parts and (check.current is None or check.current.is_done)

    def _settle_on_host(self, state: State) -> None:
        """Put a q that has come back from the device where a step on the host would leave it."""
