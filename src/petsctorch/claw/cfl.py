"""The Courant number, agreed among the ranks."""

import zlib
from typing import Any

import numpy as np
from clawpack import pyclaw
from mpi4py import MPI

from petsctorch.runtime.together import failing_together, mpi_comm

_SCALARS = (float, int, complex, np.number, np.bool_)
# As tuples, which a script is not likely to use as keys of its own.
_TIME, _STEP = ("the time",), ("the step, solver.dt,",)


class CFL(pyclaw.CFL):
    """The largest Courant number on any rank.

    Its reduction also carries a checksum of the numbers on which a step needs the ranks to agree.
    """

    def __init__(self, global_max: float) -> None:
        super().__init__(global_max)
        self._comm: MPI.Intracomm | None = None
        self._numbers: dict[Any, Any] = {}

    def get_global_max(self) -> float:
        """Return the largest number on any rank, as after `set_local_max`. Collective."""
        self._reduce()
        return self.get_cached_max()

    def update_global_max(self, new_local_max: float) -> None:
        """Raise the number to the largest that any rank reports. Collective."""
        # PyClaw's maximum goes first because it drops a NaN, on which ranks need not agree.
        super().update_global_max(new_local_max)
        self._reduce()

    def _compare_next(self, state: Any, dt: float) -> None:
        """Have the next reduction compare the time, the step and the scalars in `problem_data`."""
        self._numbers = {
            key: value
            for key, value in state.problem_data.items()
            if isinstance(value, _SCALARS) or (isinstance(value, np.ndarray) and _is_scalar(value))
        }
        self._numbers[_TIME], self._numbers[_STEP] = state.t, dt

    def _reduce(self) -> None:
        comm = mpi_comm(self._comm)
        if comm.size == 1:
            return
        compared, self._numbers = self._numbers, {}
        checksum = zlib.crc32(np.array(list(compared.values()), complex).data)
        largest = np.array([self.get_cached_max(), checksum, -checksum], dtype=float)
        comm.Allreduce(MPI.IN_PLACE, largest, op=MPI.MAX)
        self.set_global_max(float(largest[0]))
        if largest[1] != -largest[2]:
            _require_agreement(comm, compared)


def _is_scalar(array: np.ndarray) -> bool:
    return array.ndim == 0 and array.dtype.kind in "biufc"


def _require_agreement(comm: MPI.Intracomm, compared: dict[Any, Any]) -> None:
    first = comm.bcast(compared)
    with failing_together(comm):
        for key, value in compared.items():
            name = key[0] if key in (_TIME, _STEP) else f"problem_data[{key!r}]"
            theirs = first.get(key, value)
            if value != theirs and not (value != value and theirs != theirs):
                raise ValueError(
                    f"the ranks disagree: {name} is {theirs} on rank 0 and {value} on rank "
                    f"{comm.rank}. Each rank sees only its own cells, and draws its own random "
                    "numbers: reduce or broadcast the value, or run a serial script with "
                    "`petsctorch claw --whole`. Keep a value that is meant to differ in a list"
                )
