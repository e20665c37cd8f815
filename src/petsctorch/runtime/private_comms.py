"""State that lives exactly as long as a communicator, and petsctorch's own duplicates.

Communicators are unhashable and their handles are reused after `Free`, so no dictionary can hold
such state. An MPI attribute can, and its deletion is collective.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from mpi4py import MPI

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


# By id: the communicators on which only petsctorch sends, and every message is awaited.
_open: dict[int, MPI.Intracomm] = {}


def _kept(comm: MPI.Comm) -> MPI.Intracomm:
    kept = MPI.Intracomm(comm)
    _open[id(kept)] = kept
    return kept


def _duplicate(comm: MPI.Intracomm) -> MPI.Intracomm:
    # Unlike Dup, it cannot be mistaken for a blocking call that another rank is stuck in.
    duplicate, request = comm.Idup()
    request.Wait()
    return _kept(duplicate)


def split_private(comm: MPI.Intracomm, colour: int, key: int) -> MPI.Intracomm:
    """Return a part of `comm` for petsctorch's own messages. Collective."""
    return _kept(comm.Split(colour, key))


def free_private(comm: MPI.Intracomm) -> None:
    """Free what `split_private` returned. Collective."""
    del _open[id(comm)]
    if comm:
        comm.Free()


# A duplicate that no receive of the user's can take a message from. Collective on first use.
private_comm = PerCommunicator(_duplicate, free_private)


def message_is_waiting() -> bool:
    """Say whether another rank has sent this one a message of petsctorch's. Not collective."""
    return any(comm.Iprobe() for comm in _open.values() if comm)
