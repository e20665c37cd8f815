"""Measure what an object costs in memory."""

import gc
from collections.abc import Callable

from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.memory.probes import live_heap


def heap_cost(
    make: Callable[[], object], comm: MPI.Intracomm, *, unit: int, beyond: int = 0
) -> float | None:
    """Return the live heap that `make`'s result holds `beyond` some bytes, in `unit`s. Collective.

    All three are summed over the ranks. The result is None where the heap cannot be measured.
    """
    make()  # The first call also sets up packages and buffers that every later one shares.
    gc.collect()
    PETSc.garbage_cleanup()
    before = live_heap()
    kept = make()
    after = live_heap()
    del kept
    if before is None or after is None:
        return None
    return comm.allreduce(after - before - beyond) / comm.allreduce(unit)
