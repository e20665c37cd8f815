"""The communicators that grids and pools use."""

from typing import Any

from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.runtime import leaving
from petsctorch.runtime.launcher import require_matching_launcher
from petsctorch.runtime.netcdf_exit import end_netcdf_before_mpi
from petsctorch.runtime.private_comms import (
    PerCommunicator,
    free_private,
    private_comm,
    split_private,
)
from petsctorch.runtime.together import (
    abort_on_uncaught_exception,
    lowest_rank,
    mpi_comm,
    require_same,
)

# On PETSc's private duplicate of a communicator: that communicator.
_ORIGINAL = MPI.Comm.Create_keyval()


def petsc_comm(comm: MPI.Intracomm) -> PETSc.Comm:
    """Return the petsc4py form of a communicator, which does not own it."""
    return PETSc.Comm(comm)


def user_comm(comm: Any) -> MPI.Intracomm:
    """Return the communicator that the user made, as mpi4py's. Collective.

    `vec.comm` is PETSc's private duplicate of it, which is freed with the last PETSc object. It is
    traced back if it stems from the world, from self, or from a communicator seen here before.
    """
    given = mpi_comm(comm)
    if given == MPI.COMM_NULL:
        raise ValueError("comm is the null communicator: it was freed, or this rank is not in it")
    for standard in (MPI.COMM_WORLD, MPI.COMM_SELF):
        if given.Compare(standard) == MPI.CONGRUENT:
            channels_of(standard)
    original: Any = given.Get_attr(_ORIGINAL)
    users = given if original is None else original
    # For a script that runs on rank 0 alone, `petsctorch claw` makes COMM_WORLD that rank's own.
    if MPI.COMM_SELF not in (users, MPI.COMM_WORLD):
        require_matching_launcher(MPI.COMM_WORLD.size)
    return users


class Channels:
    """The communicators that all grids on one communicator share, so that a grid owns none."""

    _last_closed: PETSc.Comm | None = None

    def __init__(self, comm: MPI.Intracomm) -> None:
        abort_on_uncaught_exception()
        end_netcdf_before_mpi()
        if comm == MPI.COMM_WORLD:
            leaving.meet_at_exit()
        self._comm, self.private = MPI.Intracomm(comm), private_comm(comm)
        lowest_rank(comm, False)  # A rank that has left would notice none of PETSc's calls.
        self._lines: dict[tuple[int, int], MPI.Intracomm] = {}
        # PETSc's own duplicate is held, so that it keeps its mark. If `comm` is such a duplicate
        # itself, holding it would keep it from ever being freed.
        held = petsc_comm(comm).duplicate()
        self.petsc_comm = petsc_comm(held.tompi4py())
        self._held = held if held.tompi4py() != comm else None
        if self._held:
            held.tompi4py().Set_attr(_ORIGINAL, MPI.Intracomm(comm))

    def line(self, stride: int, length: int) -> MPI.Intracomm:
        """Return the `length` ranks, `stride` apart, that include this one. Collective."""
        if (stride, length) not in self._lines:
            rank = self.private.rank
            place = rank // stride % length
            require_same(self._comm, "Grid.axis_comm", stride=stride, length=length)
            self._lines[stride, length] = split_private(self.private, rank - place * stride, place)
        return self._lines[stride, length]

    def require_open(self) -> None:
        """Raise an error, where MPI would crash, if the user's communicator is gone."""
        if not self.private:
            raise RuntimeError("the communicator of this grid or pool has been freed")

    def open_private(self) -> MPI.Intracomm:
        """Return the communicator on which ghosts travel."""
        self.require_open()
        return self.private

    def close(self) -> None:
        while self._lines:
            free_private(self._lines.popitem()[1])
        if self._held and not PETSc.Sys.isFinalized():
            free_dropped_objects(self.petsc_comm)  # Nothing could ask for that later.
            self._held.tompi4py().Delete_attr(_ORIGINAL)
            # Its release edits the attributes of the communicator being freed, which Open MPI
            # cannot bear. So it waits here until the next one takes its place.
            Channels._last_closed = self._held
            self._held = None


channels_of = PerCommunicator(Channels, Channels.close)


def free_dropped_objects(comm: MPI.Intracomm | PETSc.Comm) -> None:
    """Free what Python has dropped, which on several ranks stays until asked for. Collective."""
    if comm.size > 1:
        PETSc.garbage_cleanup(comm)
