"""State that lives exactly as long as a communicator.

Communicators are unhashable and their handles are reused after `Free`, so no dictionary can hold
such state. An MPI attribute can, and its deletion is collective.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.runtime.together import mpi_comm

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
    return given if original is None else original


_State = TypeVar("_State")


class PerCommunicator(Generic[_State]):
    """One `make(comm)` for each communicator, closed when that communicator is freed."""

    def __init__(
        self, make: Callable[[MPI.Intracomm], _State], close: Callable[[_State], None]
    ) -> None:
        self._make = make
        self._keyval = MPI.Comm.Create_keyval(delete_fn=lambda comm, key, state: close(state))

    def __call__(self, comm: MPI.Intracomm) -> _State:
        state: Any = comm.Get_attr(self._keyval)
        if state is None:
            state = self._make(comm)
            comm.Set_attr(self._keyval, state)
        return state


class Channels:
    """The communicators that all grids on one communicator share, so that a grid owns none."""

    _last_closed: PETSc.Comm | None = None

    def __init__(self, comm: MPI.Intracomm) -> None:
        # A duplicate keeps ghost messages away from the user's receives.
        self.private = comm.Dup()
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
            line = self.private.Split(rank - place * stride, place)
            self._lines[stride, length] = MPI.Intracomm(line)
        return self._lines[stride, length]

    def require_open(self) -> None:
        """Raise an error, where MPI would crash, if the user's communicator is gone."""
        if not self.private:
            raise RuntimeError("the communicator of this grid or pool has been freed")

    def close(self) -> None:
        for comm in (*self._lines.values(), self.private):
            if comm:
                comm.Free()
        if self._held and not PETSc.Sys.isFinalized():
            self._held.tompi4py().Delete_attr(_ORIGINAL)
            # Its release edits the attributes of the communicator being freed, which Open MPI
            # cannot bear. So it waits here until the next one takes its place.
            Channels._last_closed = self._held
            self._held = None


channels_of = PerCommunicator(Channels, Channels.close)


def free_dropped_objects(comm: MPI.Intracomm) -> None:
    """Free what Python has dropped, which on several ranks stays until asked for. Collective."""
    if comm.size > 1:
        PETSc.garbage_cleanup(channels_of(comm).petsc_comm)
