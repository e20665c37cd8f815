"""Only the last rank keeps its copies."""

import time

from petsc4py import PETSc

state = PETSc.Vec().createMPI((2**16, None))
copies = []
for _ in range(100):
    state.shift(1 / (1 + state.norm()))
    if state.comm.rank == state.comm.size - 1:
        copies.append(state.array.copy())
    time.sleep(0.02)
