import gc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi4py import MPI
from petsc4py import PETSc
from support.grids import grid_arguments

import petsctorch as pt
from petsctorch.memory.probes import live_heap

RANKS = MPI.COMM_WORLD.size


@settings(max_examples=60)
@given(st.lists(st.integers(RANKS, RANKS + 20), min_size=1, max_size=3), st.data())
def test_the_partition_is_a_dmdas(sizes, data):
    # One axis may be fixed, but never all of them.
    fixed = data.draw(st.integers(0, 5)) if len(sizes) > 1 else None
    count = data.draw(st.sampled_from([n for n in range(1, RANKS + 1) if RANKS % n == 0]))
    proc_sizes = [count if axis == fixed else PETSc.DECIDE for axis in range(len(sizes))]
    da = PETSc.DMDA().create(sizes=sizes, proc_sizes=proc_sizes)
    grid = pt.Grid(sizes, proc_sizes=proc_sizes)
    assert grid.proc_sizes == da.getProcSizes()
    assert grid.ranges == da.getRanges()
    assert grid == pt.Grid.from_dmda(da)


@given(grid_arguments(RANKS))
def test_neighbours_and_lines_of_ranks(arguments):
    grid = pt.Grid(**arguments)
    assert grid.comm.allgather(grid.ranges) == [grid.ranges_of(rank) for rank in range(RANKS)]
    for axis, (_, stop) in enumerate(grid.ranges):
        line = grid.axis_comm(axis)
        assert (line.rank, line.size) == (grid.proc_coords[axis], grid.proc_sizes[axis])
        above = grid.neighbour(axis, 1)
        if stop == grid.sizes[axis] and not grid.periodic[axis]:
            assert above is None
        else:
            assert grid.ranges_of(above)[axis][0] == stop % grid.sizes[axis]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pt.Grid((2, 2, 2, 2)), "1 to 3 entries"),
        (lambda: pt.Grid((9, 0)), "at least 1, not 0"),
        (lambda: pt.Grid((9, 2.5)), "whole number, not 2.5"),
        (lambda: pt.Grid((9, 9), periodic="no"), "periodic must be"),
        (lambda: pt.Grid((9, 9), periodic=[True]), "periodic must be"),
        (lambda: pt.Grid((9, 9), proc_sizes=(RANKS + 1, None)), "cannot be made from"),
        (lambda: pt.Grid(99, ownership_ranges=[[1] * RANKS]), "not to 99"),
        (lambda: pt.Grid(RANKS + 1, ownership_ranges=[[1] * (RANKS + 1)]), "part"),
        (lambda: pt.Grid((2**22,) * 3), "too large for PETSc's"),
        (lambda: pt.Grid((1024,) * 3).field(dof=2**34), "too large for PETSc's"),
        (lambda: pt.Grid(RANKS, periodic=True).field(ghost=2), "too small for ghost width 2"),
        (lambda: pt.Grid(9).field(dof=0), "dof must be at least 1"),
        (lambda: pt.Grid(9).field(stencil="cross"), "not 'cross'"),
        (lambda: pt.Grid(9).field(dtype=object), "holds numbers"),
        (lambda: pt.Grid(9, comm=MPI.Intracomm()), "null communicator"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.skipif(RANKS == 1, reason="needs two ranks")
def test_faults_of_one_rank_reach_all(comm):
    with pytest.raises(ValueError, match="too small for"):
        pt.Grid(1)
    with pytest.raises(ValueError, match="too small for ghost width 2"):
        pt.Grid(2 * RANKS - 1).field(ghost=2)
    with pytest.raises(ValueError, match=r"sizes is \(9,\) on rank 0 and \(10,\) on rank 1"):
        pt.Grid(9 + comm.rank)
    with pytest.raises(ValueError, match="dof is 1 on rank 0 and 2 on rank 1"):
        pt.Grid(9).field(dof=1 + comm.rank)
    with pytest.raises(ValueError, match="not 0"):
        pt.Grid(9 * comm.rank)


def test_a_grid_outlives_its_dmda_but_not_its_communicator(comm):
    assert pt.Grid(9, comm=PETSc.Vec().createMPI(9).comm) == pt.Grid(9)
    own = comm.Dup()
    pt.Grid(9, comm=own)
    da = PETSc.DMDA().create(sizes=(9,), boundary_type="periodic", comm=own)
    grid = pt.Grid.from_dmda(da)
    da.destroy()
    field = grid.field(ghost=1)
    field.array = 1
    field.exchange()
    assert (field.ghosted == 1).all()
    own.Free()
    with pytest.raises(RuntimeError, match=r"communicator .* has been freed"):
        grid.field()


@pytest.mark.skipif(live_heap() is None, reason="needs glibc's heap statistics")
def test_memory_stays_flat_on_subcommunicators(comm):
    def cycles(count):
        for _ in range(count):
            half = comm.Split(comm.rank // 2)
            for where in (half, comm):
                grid = pt.Grid((8, 8, 8), periodic=True, comm=where)
                grid.axis_comm(2)
                grid.field(2, 1).exchange()
            half.Free()
        gc.collect()
        return live_heap()

    def bare_datatypes(count):
        for _ in range(count):
            MPI.DOUBLE.Create_subarray((8, 8), (8, 1), (0, 1)).Commit().Free()
        return live_heap()

    # A leak grows in every window; one of MPI's own pools, in only some.
    ours = np.diff([cycles(30) for _ in range(4)]).min()
    # MPICH 5.0.1 itself loses 64 bytes with each datatype, and a cycle makes up to eight.
    by_mpi = np.diff([bare_datatypes(8 * 30) for _ in range(4)]).min()
    assert ours - by_mpi <= 15_000
