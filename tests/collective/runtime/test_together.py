import pytest
from petsc4py import PETSc

from petsctorch.runtime.together import failing_together, mpi_comm, raised_everywhere, require_same


def test_one_ranks_error_is_raised_on_all(comm):
    with pytest.raises(KeyError, match="lost") as caught, failing_together(comm):
        if comm.rank == comm.size - 1:
            raise KeyError("lost")
    assert raised_everywhere(caught.value)


def test_the_lowest_rank_wins(comm):
    with pytest.raises(ValueError, match="from 0"), failing_together(comm):
        raise ValueError(f"from {comm.rank}")


def test_an_error_that_cannot_travel_keeps_its_text(comm):
    class LocalError(Exception):
        pass

    with pytest.raises((LocalError, RuntimeError), match="odd"), failing_together(comm):
        if comm.rank == 0:
            raise LocalError("odd")


def test_differing_arguments_are_named(comm):
    require_same(comm, "f", sizes=(1, 2))
    if comm.size > 1:
        with pytest.raises(ValueError, match="dof is 0 on rank 0 and 1 on rank 1"):
            require_same(comm, "f", sizes=(1, 2), dof=comm.rank)


def test_both_kinds_of_communicator_are_taken(comm):
    assert mpi_comm(None) == mpi_comm(PETSc.COMM_WORLD) == mpi_comm(comm) == comm
    with pytest.raises(TypeError, match="'world'"):
        mpi_comm("world")
