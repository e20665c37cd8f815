"""Keep a solver's arrays on its device between outputs.

Meanwhile tensors stand where the NumPy arrays were, in the same shapes and order. PyClaw's time
loop, its boundaries and its Runge-Kutta methods only slice and add them, and so run unchanged.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from petsctorch.claw.state import State
from petsctorch.claw.values import Values


class _Copyable(Tensor):
    """Has the one method of NumPy's that PyClaw's time loop calls."""

    def copy(self, order: str) -> Tensor:
        return self.clone()


class _DeviceValues(Values):
    """Stands in for a state's q or aux."""

    def __init__(self, host: Values, tensor: Tensor) -> None:
        super().__init__(host._partition)
        self.host = host
        self.set(tensor)

    @property
    def own_bytes(self) -> int:
        return self.host.own_bytes

    def get(self) -> Tensor:
        return self.stored.as_subclass(_Copyable)

    def set(self, array: Tensor) -> None:
        self.stored = array.as_subclass(Tensor)

    def on_host(self, index: Any = ...) -> np.ndarray:
        return self.stored[index].cpu().numpy()


class Residence:
    """Moves a solver and its state to a device, until `leave`."""

    def __init__(self, solver: Any, state: State, device: torch.device) -> None:
        self._solver, self._state, self._device = solver, state, device
        self._ghosted = solver.qbc, solver.auxbc
        # A register keeps nothing from step to step, and most share their aux.
        self._states = [state, *(getattr(solver, "_registers", None) or ())]
        tensors = [{"q": self._upload(state.q)}]
        tensors += [{"q": torch.empty_like(tensors[0]["q"])} for _ in self._states[1:]]
        uploaded: dict[int, Tensor] = {}
        for each, own in zip(self._states, tensors, strict=True):
            if (aux := each._values["aux"].stored) is not None:
                if id(aux) not in uploaded:
                    uploaded[id(aux)] = self._upload(aux)
                own["aux"] = uploaded[id(aux)]
        qbc, auxbc = map(self._zeros_like, self._ghosted)
        slope = getattr(solver, "dq_dt", None)
        if slope is not None:  # A step that was rejected is taken again with its first slope.
            solver.dq_dt = self._upload(slope)

        # Only now that all has fitted on the device.
        solver.qbc, solver.auxbc = qbc, auxbc
        for each, own in zip(self._states, tensors, strict=True):
            for name, tensor in own.items():
                each._values[name] = _DeviceValues(each._values[name], tensor)

    def _upload(self, array: np.ndarray) -> Tensor:
        ordered = np.require(array, np.float64, ["F_CONTIGUOUS", "WRITEABLE"])
        return torch.from_numpy(ordered).to(self._device, copy=True)

    def _zeros_like(self, array: np.ndarray) -> Tensor:
        zeros = torch.zeros(array.shape[::-1], dtype=torch.float64, device=self._device)
        return zeros.permute(*reversed(range(array.ndim)))

    def leave(self) -> State:
        """Give the solver and the state NumPy arrays again, with the new q. Return the state."""
        solver, q = self._solver, self._state._values["q"]
        for state in self._states:
            for name, values in state._values.items():
                if isinstance(values, _DeviceValues):
                    state._values[name] = values.host
        solver.qbc, solver.auxbc = self._ghosted
        self._state.q = np.asfortranarray(q.on_host())
        if getattr(solver, "dq_dt", None) is not None:
            solver.dq_dt = solver.dq_dt.cpu().numpy()
        return self._state
