"""Make ranks fail together, so that none waits for another that has left."""

import pickle
import sys
import traceback
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Any

from mpi4py import MPI

from petsctorch.runtime.output import drain
from petsctorch.runtime.private_comms import private_comm

_RAISED_EVERYWHERE = "_petsctorch_raised_everywhere"
# Above the tags of ghost exchanges, which share the private communicator.
_LOWEST_TAG, _SAME_TAG = 100, 101


def mpi_comm(comm: Any = None) -> MPI.Intracomm:
    """Return the mpi4py form of a PETSc or mpi4py communicator; None means PETSc's default."""
    if isinstance(comm, MPI.Intracomm):
        return comm
    # Imported late: it initialises PETSc, which fixes the options database.
    from petsc4py import PETSc

    if comm is None:
        comm = PETSc.Sys.getDefaultComm()
    if not isinstance(comm, PETSc.Comm):
        raise TypeError(f"comm must be a PETSc or mpi4py communicator, not {comm!r}")
    return comm.tompi4py()


def lowest_rank(comm: MPI.Intracomm, where: bool) -> int | None:
    """Return the lowest rank on which `where` holds, or None. Collective.

    This is an Allreduce by plain messages, since a rank that is about to exit can see those.
    """
    rank, size = comm.rank, comm.size
    lowest, other, distance = array("i", [rank if where else size]), array("i", [0]), 1
    while distance < size:
        above, below = (rank + distance) % size, (rank - distance) % size
        private_comm(comm).Sendrecv(lowest, above, _LOWEST_TAG, other, below, _LOWEST_TAG)
        lowest[0] = min(lowest[0], other[0])
        distance *= 2
    return lowest[0] if lowest[0] < size else None


@contextmanager
def failing_together(comm: MPI.Intracomm) -> Iterator[None]:
    """Run rank-local work; if any rank raises or exits, all raise the lowest such rank's error.

    Collective on leaving. The body must make no collective call that a failed rank would skip.
    """
    own: BaseException | None = None
    try:
        yield
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        own = error
    rank = lowest_rank(comm, own is not None)
    if rank is None:
        return
    if own is None or rank != comm.rank:
        shared = comm.bcast(None, root=rank)
    else:
        shared = own
        if comm.size > 1:
            comm.bcast(_portable(own, rank), root=rank)
    setattr(shared, _RAISED_EVERYWHERE, comm.size == MPI.COMM_WORLD.size)
    try:
        raise shared
    finally:
        del own, shared  # Or this frame and the traceback would keep each other, and the caller's.


def raised_everywhere(error: BaseException) -> bool:
    """Say whether `failing_together` raised this error on every rank of the job."""
    return getattr(error, _RAISED_EVERYWHERE, False)


def _portable(error: BaseException, rank: int) -> BaseException:
    """Return a copy for the other ranks. No traceback travels, so a note gives the place."""
    copy: BaseException = RuntimeError(f"{type(error).__name__}: {error}")
    with suppress(Exception):  # Users' exception classes need not survive a trip between ranks.
        if str(unpickled := pickle.loads(pickle.dumps(error))) == str(error):
            copy = unpickled
    place = traceback.extract_tb(error.__traceback__)[-1]
    copy.add_note(f"(raised on rank {rank}, in {place.name} at {place.filename}:{place.lineno})")
    return copy


def require_same(comm: MPI.Intracomm, call: str, **arguments: Any) -> None:
    """Raise ValueError on all ranks unless all passed equal `arguments` to `call`. Collective."""
    if comm.size == 1:
        return
    above, below = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    their_call, theirs = private_comm(comm).sendrecv(
        (call, arguments), above, _SAME_TAG, source=below, recvtag=_SAME_TAG
    )
    # All ranks below the first that differs from its neighbour are like rank 0.
    with failing_together(comm):
        if comm.rank and call != their_call:
            raise ValueError(
                f"{call} is collective, but rank 0 called {their_call} and rank {comm.rank} {call}"
            )
        for name, value in arguments.items() if comm.rank else ():
            if value != theirs.get(name):
                raise ValueError(
                    f"{call} is collective, but {name} is {theirs.get(name)!r} on rank 0 "
                    f"and {value!r} on rank {comm.rank}"
                )


def can_abort_job() -> bool:
    """Say whether MPI is running, on more than one rank."""
    return MPI.Is_initialized() and not MPI.Is_finalized() and MPI.COMM_WORLD.size > 1


def abort_job(code: int = 1) -> None:
    """End every rank now, if there is more than one."""
    if can_abort_job():
        # MPICH's launcher drops what it has not read by the time that it hears of an abort.
        drain(sys.stdout)
        drain(sys.stderr)
        MPI.COMM_WORLD.Abort(code)


def abort_on_uncaught_exception() -> None:
    """End the job when an exception ends one rank, which would hang in petsc4py's exit handler."""
    previous = sys.excepthook
    if getattr(previous, "__module__", None) == __name__:
        return

    def report_and_abort(
        kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        previous(kind, error, frames)
        if not raised_everywhere(error):
            abort_job()

    sys.excepthook = report_and_abort
