"""Hold the estimate of a grid's memory against real DMDAs and Fields, on any number of ranks."""

import pytest
from mpi4py import MPI
from petsc4py import PETSc

import petsctorch as pt
from petsctorch.memory import probes

CASES = [
    {"sizes": (101, 96, 90), "dof": 1, "ghost": 2, "periodic": False},
    {"sizes": (1100, 901), "dof": 3, "ghost": 3, "periodic": True},
    {"sizes": (10**6,), "dof": 2, "ghost": 1, "periodic": False},
]


def plain(sizes, dof, ghost, periodic):
    boundary = ("periodic" if periodic else "none",) * len(sizes)
    da = PETSc.DMDA().create(sizes=sizes, dof=dof, stencil_width=ghost, boundary_type=boundary)
    pairs = [(da.createGlobalVec(), da.createLocalVec()) for _ in range(2)]
    for pair in pairs:
        da.globalToLocal(*pair)
    return da, pairs


def light(sizes, dof, ghost, periodic):
    grid = pt.Grid(sizes, periodic=periodic)
    fields = [grid.field(dof=dof, ghost=ghost) for _ in range(2)]
    for field in fields:
        field.ghosted[...] = 1
        field.exchange()
    return fields


def private_memory():
    PETSc.garbage_cleanup()
    probes.malloc_trim()
    return probes.proc_figures("status")["RssAnon"]


def growth(make, case):
    before = private_memory()
    held = make(**case)
    after = private_memory()
    del held
    return after - before


def check_estimate(case):
    comm = MPI.COMM_WORLD
    widths = {"index_bytes": PETSc.IntType().itemsize, "scalar_bytes": PETSc.ScalarType().itemsize}
    estimate = pt.memory_estimate(**case, **widths, ranks=comm.size, fields=2)
    ratios = []
    for make, expected in (plain, estimate.plain), (light, estimate.light):
        # MPI enlarges buffers of its own now and then, and keeps them.
        least = growth(make, case)
        for _ in range(2):
            if comm.allreduce(least, MPI.MAX) > 1.03 * expected:
                least = min(least, growth(make, case))
        measured = comm.allreduce(least, MPI.MAX)
        assert expected == pytest.approx(measured, rel=0.1), make.__name__
        ratios.append(expected / measured)
    return ratios
