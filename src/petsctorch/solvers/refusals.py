"""Turn an error inside PETSc into one line, on every rank."""

import contextlib
import re
import time
from collections.abc import Iterator

from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.runtime.together import failing_together

_SECONDS_TO_MEET = 10


@contextlib.contextmanager
def refusals_as_one_line(comm: MPI.Intracomm, lead: str = "") -> Iterator[None]:
    """Turn PETSc's refusal of an option into the same ValueError on every rank.

    The body is collective, so an error on some ranks alone leaves the others waiting in it. Then
    nobody comes to the meeting, and the error is raised as it is, for the caller to end the job.
    """
    meeting = comm.Dup()
    try:
        yield
    except PETSc.Error as error:
        arrived, deadline = meeting.Ibarrier(), time.monotonic() + _SECONDS_TO_MEET
        while not arrived.Test():
            if time.monotonic() > deadline:
                raise
            time.sleep(0.001)
        meeting.Free()
        with failing_together(comm):
            raise ValueError(lead + _cause(error)) from None
    meeting.Free()


def _cause(error: PETSc.Error) -> str:
    if error.__cause__ is not None:
        return str(error.__cause__)
    lines = [re.sub(r"^\[ *\d+\] ", "", line) for line in str(error).splitlines()[1:]]
    words = [line for line in lines if not re.search(r"\(\) at |https?://", line)]
    return "PETSc: " + (" ".join(words[-1].split()) if words else f"error {error.ierr}")


@contextlib.contextmanager
def abandoned_on_error(solver: PETSc.Object) -> Iterator[None]:
    """Keep a solver from ever being freed if PETSc fails in the middle of its solve.

    Multigrid, at any depth, then still points to vectors that it borrowed, and frees them twice.
    """
    try:
        yield
    except PETSc.Error:
        solver.incRef()
        raise
