"""One solver's compiled sweeps, run on its ghosted arrays, on the host or on its device."""

import importlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from petsctorch.claw import ghosts, kernel_choice
from petsctorch.claw.common_block import CommonBlock
from petsctorch.claw.riemann.contract import RiemannSolver
from petsctorch.claw.state import State
from petsctorch.claw.sweeps import Classic, SharpClaw, Sweeps
from petsctorch.runtime.device import usable_device
from petsctorch.runtime.threads import limit_torch_threads
from petsctorch.runtime.together import failing_together


class TorchKernels:
    """Stands for a solver's Fortran. Making one is collective.

    A Fortran module's constants must just have been set from the state.
    """

    def __init__(self, solver: Any, state: State) -> None:
        limit_torch_threads()
        with failing_together(state.patch.partition.comm):
            self.device = usable_device(solver.device, f"device={solver.device!r}", in_petsc=False)
        self._block, riemann = None, solver.rp
        if (twin := kernel_choice.twin_of(riemann)) is not None:
            module, _, name = twin.home.partition(".")
            self._block = CommonBlock(riemann)
            riemann = getattr(importlib.import_module(f"{__package__}.riemann.{module}"), name)
        self._sweeps = Sweeps(riemann)

    @property
    def is_elsewhere(self) -> bool:
        """Whether the kernels cannot read NumPy's arrays."""
        return self.device != torch.device("cpu")

    @property
    def is_twin(self) -> bool:
        """Whether the Riemann solver stands in for a Fortran one."""
        return self._block is not None

    def refresh(self) -> None:
        """Take up new values of what a user's functions close over."""
        if not self.is_twin:
            self._sweeps.refresh()

    def step(self, solver: Any, state: State, method: Classic, *, is_split: bool) -> Tensor:
        """Advance `solver.qbc` in place, and return this rank's Courant number. Collective."""
        q, partition = self._placed(solver.qbc), state.patch.partition
        aux, data = self._placed(solver.auxbc), self._problem_data(solver, state)
        arguments = (q, aux, solver.dt, state.grid.delta, data)
        if not is_split:
            courant_number = self._sweeps.step(method, *arguments)
        else:
            courant_number = self._sweeps.sweep(method, 0, *arguments)
            for axis in range(1, solver.num_dim):
                ghosted = q if self.is_elsewhere else solver.qbc
                ghosts.exchange_between_sweeps(partition, ghosted, solver.num_ghost, axis)
                courant_number = courant_number.maximum(
                    self._sweeps.sweep(method, axis, *arguments)
                )
        if self.is_elsewhere and isinstance(solver.qbc, np.ndarray):
            torch.from_numpy(solver.qbc).copy_(q)
        return courant_number

    def change(self, solver: Any, state: State, method: SharpClaw) -> tuple[Any, Tensor]:
        """Return dt times the rate of change, of the same kind as `qbc`, and the Courant number."""
        q, aux = self._placed(solver.qbc), self._placed(solver.auxbc)
        data = self._problem_data(solver, state)
        change, number = self._sweeps.change(method, q, aux, solver.dt, state.grid.delta, data)
        return change.cpu().numpy() if isinstance(solver.qbc, np.ndarray) else change, number

    def add_quotient(self, q: Any, change: Any, divisor: float) -> None:
        """Add `change / divisor` to q in one pass, rounding as NumPy does."""
        target = torch.as_tensor(q)
        target.addcdiv_(torch.as_tensor(change), target.new_full((), divisor))

    def _placed(self, array: np.ndarray | Tensor) -> Tensor:
        return array if isinstance(array, Tensor) else torch.from_numpy(array).to(self.device)

    def _problem_data(self, solver: Any, state: State) -> dict[str, Any]:
        if self._block is None:
            return state.problem_data

        def is_meant(name: str, value: np.ndarray) -> bool:
            # Under the command, no solver of serial PyClaw's can have been the writer.
            given = state.problem_data.get(name)
            if kernel_choice.defaults.uses_torch or np.array_equal(value, given):
                return True
            kernel_choice.say_once(
                state,
                f"the torch kernels ignore a write to {kernel_choice.name_of(solver.rp)}.cparam."
                f"{name}; to change it, set problem_data and call state.set_cparam(solver.rp)",
            )
            return False

        self._block.follow(is_meant)
        return self._block.values


def count_waves(riemann: RiemannSolver, state: State) -> int:
    """Return how many waves a user's solver gives for a state."""
    aux = torch.as_tensor(state.aux) if state.num_aux else None
    return Sweeps(riemann).count_waves(torch.as_tensor(state.q), aux, state.problem_data)


def read_together(numbers: list[Tensor], q: np.ndarray | Tensor | None) -> tuple[list[float], bool]:
    """Return the numbers, and whether there is a q with a finite sum, for one wait."""
    if q is None:
        return torch.stack(numbers).tolist(), False
    *values, total = torch.stack([*numbers, torch.as_tensor(q).sum()]).tolist()
    return values, bool(np.isfinite(total))
