"""The Courant number, agreed among the ranks."""

import numpy as np
from clawpack import pyclaw
from mpi4py import MPI

from petsctorch.runtime.together import mpi_comm


class CFL(pyclaw.CFL):
    """The largest Courant number on any rank."""

    def __init__(self, global_max: float) -> None:
        super().__init__(global_max)
        self._comm = mpi_comm()

    def update_global_max(self, new_local_max: float) -> None:
        """Raise the number to the largest that any rank reports. Collective."""
        # PyClaw's maximum goes first because it drops a NaN, on which ranks need not agree.
        super().update_global_max(new_local_max)
        if self._comm.size > 1:
            largest = np.array(self.get_cached_max(), dtype=float)
            self._comm.Allreduce(MPI.IN_PLACE, largest, op=MPI.MAX)
            self.set_global_max(float(largest))
