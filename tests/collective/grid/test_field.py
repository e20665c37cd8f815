import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi4py import MPI
from petsc4py import PETSc
from support.grids import grid_arguments, numbered

import petsctorch as pt
from petsctorch.memory import ledger


@settings(max_examples=120)
@given(st.data(), st.integers(0, 3), st.integers(1, 3), st.sampled_from(["box", "star"]))
def test_ghosts_equal_those_of_a_dmda(data, ghost, dof, stencil):
    arguments = data.draw(grid_arguments(MPI.COMM_WORLD.size, ghost))
    grid = pt.Grid(**arguments)
    field = grid.field(dof, ghost, stencil=stencil)
    field.ghosted = -1
    field.array = numbered(grid, dof)
    field.exchange()

    da = PETSc.DMDA().create(
        sizes=arguments["sizes"],
        dof=dof,
        boundary_type=["periodic" if wraps else "ghosted" for wraps in arguments["periodic"]],
        stencil_type=stencil,
        stencil_width=ghost,
        ownership_ranges=arguments["ownership_ranges"],
    )
    whole, local = da.createGlobalVec(), da.createLocalVec()
    whole.array[:] = numbered(grid, dof).ravel()
    local.set(-1)
    da.globalToLocal(whole, local)
    assert grid.ranges == da.getRanges()
    np.testing.assert_array_equal(field.ghosted.ravel(), local.array_r)
    assert field.to_vec().equal(whole)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128, np.int8])
def test_exchanges_overlap_and_end_in_any_order(dtype):
    grid = pt.Grid((6, 7), periodic=True)
    whole = np.arange(42).reshape(7, 6, 1).astype(dtype)
    fields = [grid.field(1, 2, dtype=dtype) for _ in range(2)]
    for shift, field in enumerate(fields):
        field.array = whole[grid.slices] + shift
        field.exchange_begin()
    wrapped = np.pad(whole, [(2, 2), (2, 2), (0, 0)], mode="wrap")
    window = tuple(slice(side.start, side.stop + 4) for side in grid.slices)
    for shift in (1, 0):
        fields[shift].exchange_end()
        np.testing.assert_array_equal(fields[shift].ghosted, wrapped[window] + shift)


def test_exchange_leaves_the_users_messages_alone(comm):
    field = pt.Grid(9, periodic=True).field(ghost=1)
    inbox = np.zeros(1)
    request = comm.Irecv(inbox, MPI.ANY_SOURCE, MPI.ANY_TAG)
    field.exchange()
    comm.Send(np.full(1, 7.0), comm.rank)
    request.Wait()
    assert inbox == 7


def test_misordered_exchange_calls_are_refused():
    field = pt.Grid(9).field(ghost=1)
    with pytest.raises(RuntimeError, match="needs an exchange_begin"):
        field.exchange_end()
    field.exchange_begin()
    for call in (field.exchange, field.exchange_begin, field.free):
        with pytest.raises(RuntimeError, match="call exchange_end first"):
            call()
    field.exchange_end()


def test_a_fortran_array_is_shared_through_its_transpose():
    grid = pt.Grid((7, 6), periodic=True)
    q = np.zeros((3, *(n + 2 for n in grid.shape[::-1])), order="F")
    field = grid.field(3, 1, ghosted=q.T)
    field.array += 5
    field.exchange()
    assert (q == 5).all()
    with pytest.raises(ValueError, match="C-contiguous"):
        grid.field(3, 1, ghosted=np.asfortranarray(q.T))
    with pytest.raises(ValueError, match="this rank needs"):
        grid.field(3, 2, ghosted=q.T)
    field.ghosted.resize(q.size, refcheck=False)
    with pytest.raises(ValueError, match="ghosted has shape"):
        field.exchange()


def test_vec_round_trip_refreshes_the_cached_norm():
    grid = pt.Grid((5, 7))
    field = grid.field(2, 1)
    vec = field.to_vec()
    assert (vec.norm(), vec.block_size) == (0, 2)
    field.array = numbered(grid, 2)
    assert field.to_vec(vec).norm(PETSc.NormType.NORM_1) == 70 * 71 / 2
    assert vec.norm() > 0
    np.testing.assert_array_equal(grid.field(2).from_vec(vec).array, field.array)


def test_a_vec_of_another_layout_is_refused_on_all_ranks(comm):
    field = pt.Grid(3 * comm.size).field()
    vec = PETSc.Vec().createMPI((3 + (comm.rank == 0), None))
    for call in (field.to_vec, field.from_vec):
        with pytest.raises(ValueError, match="the Vec's ranks own"):
            call(vec)
    transposed = pt.dmda(sizes=(1, 3 * comm.size), proc_sizes=(1, comm.size)).createGlobalVec()
    with pytest.raises(ValueError, match="the Vec's DMDA has ownership ranges"):
        field.from_vec(transposed)
    with pytest.raises(ValueError, match="nested"):
        field.from_vec(PETSc.Vec().createNest([field.to_vec()]))


def test_a_copy_keeps_array_and_ghosts_in_one_memory():
    field = pt.Grid(9).field(ghost=1)
    field.ghosted = 3
    twin = copy.deepcopy(field)
    twin.array = 4
    assert twin.ghosted[0] == 3 and twin.ghosted[1] == 4 and (field.ghosted == 3).all()


def test_free_releases_the_memory_and_later_use_is_an_error():
    def declared():
        return sum(e.nbytes for e in ledger.entries() if e.label == "Field 31, dof 7")

    field = pt.Grid(31).field(7, 1)
    assert declared() == field.nbytes == field.ghosted.nbytes
    field.free()
    assert declared() == field.nbytes == 0
    with pytest.raises(RuntimeError, match="freed"):
        field.exchange()
