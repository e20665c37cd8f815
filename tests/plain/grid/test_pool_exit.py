from support.launch import python

PROGRAM = """
import sys
import petsc4py
petsc4py.init(["", "-objects_dump", "all", "-malloc_dump"])
from mpi4py import MPI
import petsctorch as pt

own = MPI.COMM_WORLD.Dup()
for comm in (None, MPI.COMM_SELF, own):
    field = pt.Grid((8, 8), periodic=True, comm=comm).field(ghost=1)
    field.exchange()
    field.dmda()
    with field.lease_dmda():
        pass
own.Free()
assert not {"torch", "llvmlite"} & set(sys.modules)
"""


def test_a_full_pool_leaves_nothing_behind_and_needs_no_torch():
    finished = python(PROGRAM, ranks=2)
    assert "DM" not in finished.stdout + finished.stderr
