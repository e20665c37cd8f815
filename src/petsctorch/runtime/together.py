"""Make ranks fail together, so that none waits for another that has left."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any

from mpi4py import MPI

_RAISED_EVERYWHERE = "_petsctorch_raised_everywhere"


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


def first_reported(comm: MPI.Intracomm, report: Any) -> Any:
    """Return the `report` of the lowest rank where it is not None, or None. Collective."""
    if comm.size == 1:
        return report
    reporter = comm.allreduce(comm.size if report is None else comm.rank, op=MPI.MIN)
    return None if reporter == comm.size else comm.bcast(report, root=reporter)


@contextmanager
def failing_together(comm: MPI.Intracomm) -> Iterator[None]:
    """Run rank-local work; if any rank raises, all raise the lowest such rank's error.

    Collective on leaving. The body must make no collective call that a failed rank would skip.
    """
    own: Exception | None = None
    try:
        yield
    except Exception as error:
        own = error
    report = first_reported(comm, None if own is None else (comm.rank, _portable(own)))
    if report is None:
        return
    rank, shared = report
    if own is not None and rank == comm.rank:
        shared = own
    else:
        shared.add_note(f"(raised on rank {rank})")
    setattr(shared, _RAISED_EVERYWHERE, comm.size == MPI.COMM_WORLD.size)
    raise shared


def raised_everywhere(error: BaseException) -> bool:
    """Say whether `failing_together` raised this error on every rank of the job."""
    return getattr(error, _RAISED_EVERYWHERE, False)


def _portable(error: Exception) -> Exception:
    try:
        copy = pickle.loads(pickle.dumps(error))
        if str(copy) == str(error):
            return copy
    except Exception:  # Users' exception classes need not survive a trip between ranks.
        pass
    return RuntimeError(f"{type(error).__name__}: {error}")


def require_same(comm: MPI.Intracomm, call: str, **arguments: Any) -> None:
    """Raise ValueError on all ranks unless all passed equal `arguments` to `call`. Collective."""
    if comm.size == 1:
        return
    on_first = comm.bcast(arguments, root=0)
    with failing_together(comm):
        for name, value in arguments.items():
            if value != on_first.get(name):
                raise ValueError(
                    f"{call} is collective, but {name} is {on_first.get(name)!r} on rank 0 "
                    f"and {value!r} on rank {comm.rank}"
                )


def can_abort_job() -> bool:
    """Say whether MPI is running, on more than one rank."""
    return MPI.Is_initialized() and not MPI.Is_finalized() and MPI.COMM_WORLD.size > 1


def abort_job(code: int = 1) -> None:
    """End every rank now, if there is more than one."""
    if can_abort_job():
        sys.stdout.flush()
        sys.stderr.flush()
        MPI.COMM_WORLD.Abort(code)


def abort_on_uncaught_exception() -> None:
    """End the job when an exception ends one rank, which would hang in petsc4py's exit handler."""
    previous = sys.excepthook
    if getattr(previous, "__module__", None) == __name__:
        return

    def report_and_abort(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        previous(kind, error, traceback)
        if not raised_everywhere(error):
            abort_job()

    sys.excepthook = report_and_abort
